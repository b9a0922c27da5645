"""Reading a YAML file, within limits that refuse a runaway one quickly."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halation.errors import HalationError, first_line

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000  # with each alias counted as what it stands for
MAX_REFERENCES = 500
PARSE_ERRORS = (yaml.YAMLError, OmegaConfBaseException, RecursionError)

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)")


def read_config(path: Path) -> DictConfig:
    text = _read_text(path.expanduser())
    try:
        check_extent(text, f"cannot read the config {path}")
        tree = OmegaConf.create(text)
    except PARSE_ERRORS as error:
        raise HalationError(f"cannot read the config {path}: {brief(error)}") from error
    except AssertionError:  # OmegaConf's answer to a file that holds one number
        tree = OmegaConf.create([])
    if not isinstance(tree, DictConfig):
        raise HalationError(f"the config {path} must hold sections such as job, data and model")
    check_references(tree)
    return tree


def brief(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        hint = "; write paths with forward slashes" if "escape" in str(error.problem) else ""
        return f"line {error.problem_mark.line + 1}: {error.problem}{hint}"
    return "it nests too deeply" if isinstance(error, RecursionError) else first_line(error)


def check_extent(text: str, refusal: str) -> None:
    """From the parser's events, before anything is built."""
    values = 0
    open_nodes: list[tuple[str | None, int]] = []  # each one's anchor, and the count at its start
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            anchored[anchor] = values - start
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH:
            raise HalationError(f"{refusal}: it nests more than {MAX_DEPTH} levels deep")
        if values > MAX_VALUES:
            raise HalationError(f"{refusal}: it holds more than {MAX_VALUES:,} keys and values")


def check_references(tree: DictConfig) -> None:
    """OmegaConf resolves a `${reference}` anew each time that it is met, so a short chain of them can take hours."""
    texts = dict(_texts(OmegaConf.to_container(tree), ()))
    followed = 0

    def follow(place: tuple[str, ...], chain: frozenset[tuple[str, ...]]) -> None:
        nonlocal followed
        for dots, key in _REFERENCE.findall(texts[place]):
            if (followed := followed + 1) > MAX_REFERENCES or len(chain) > MAX_DEPTH:
                raise HalationError(f"the config's references expand to more than {MAX_REFERENCES}, or nest too deeply")
            target = (*(place[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))
            for other in texts.keys() - chain:
                if other[: len(target)] == target:
                    follow(other, chain | {other})

    for place in texts:
        follow(place, frozenset([place]))


def _texts(node: object, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """The values that hold a reference."""
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _texts(value, (*place, str(key)))
    elif isinstance(node, str) and "${" in node:
        yield place, node


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise HalationError(f"{path} is over {MAX_BYTES // 2**20} MiB, which is too large for a config")
        return content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except OSError as error:
        raise HalationError(f"cannot read the config {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise HalationError(f"the config {path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
