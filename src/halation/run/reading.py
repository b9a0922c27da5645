"""One YAML file, then dotted overrides, to a checked config."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halation.config_file import PARSE_ERRORS, brief, check_depth, check_references, read_config
from halation.data.toml_sources import is_toml, read_toml
from halation.errors import HalationError
from halation.hub import is_repository
from halation.models.config import FineTuneConfig
from halation.pretrained.pipeline import Pipeline
from halation.pretrained.single_file import is_weight_file
from halation.run.config import BUILT_IN_MODELS, Config, model_class
from halation.run.importing import TARGET
from halation.sections import validate
from halation.terminal import is_first_rank
from halation.training.run_folder import RunFolder

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

# Each is a file or a folder if there is one of that name, and otherwise a Hugging Face id.
SOURCE_KEYS = ("tokenizer.path", *{f"model.{key}": 0 for each in BUILT_IN_MODELS.values() for key in each.source_keys})
_PATH_KEYS = ("job.path_local", "data.path", "data.cache", "data.masks", *SOURCE_KEYS)
_TEXT_KEYS = ("data.caption_prefix", "data.default_caption", "data.caption_column")  # YAML would drop their spaces.
_NEVER_NULL = ("job.path_local", "data.path", "tokenizer.path")

log = logging.getLogger(__name__)


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Paths come back absolute, so that the config means the same from any working directory."""
    tree = _read(source)
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    for override in overrides:
        _apply(tree, override)
    check_references(tree)
    try:
        _choose_data(tree, [override.partition("=")[0] for override in overrides])
        _mend_backslashes(tree)
        _follow_pretrained(tree)
        if missing := sorted(OmegaConf.missing_keys(tree)):
            raise HalationError(f"no value for {', '.join(missing)}; set each in the file, or add {missing[0]}=VALUE")
        config = validate(Config, _without_overruled(OmegaConf.to_container(tree, resolve=True)))
    except OmegaConfBaseException as error:
        raise HalationError(f"{error.full_key}: {brief(error)}") from error

    _warn_of_shadowed_preset(config, overrides)
    if isinstance(source, str | os.PathLike) and not any(item.startswith("job.path_local=") for item in overrides):
        _refuse_moved_run(Path(source).expanduser(), Path(config.job.path_local).expanduser())
    values = config.model_dump()
    values["job"]["path_local"] = _absolute(config.job.path_local)
    change_data_paths(values["data"], _absolute)
    _expand_toml(values["data"])
    values["data"]["cache"] = config.data.cache and _absolute(config.data.cache)
    change_sources(values, located)
    if (objective := values["objective"]).get("kind") == "dmd" and isinstance(objective.get("teacher"), str):
        objective["teacher"] = located(objective["teacher"])
    return validate(Config, values)


def overridden(source: ConfigSource, overrides: Iterable[str]) -> Any:
    """Return the config's keys with the overrides in place, as plain values that are not yet checked."""
    tree = _read(source)
    for override in overrides:
        _apply(tree, override)
    return OmegaConf.to_container(tree)


def located(source: str) -> str:
    """Return a file or a folder as an absolute path, and a Hugging Face id as it is."""
    return local if source not in ("", "bytes") and Path(local := _absolute(source)).exists() else source


def change_data_paths(data: dict[str, Any], change: Callable[[str], str]) -> None:
    """`data` is a dumped section, whose datasets and folders of masks are changed in place."""
    for section in (data, *data["sources"]):
        section |= {key: change(section[key]) for key in ("path", "masks") if isinstance(section.get(key), str)}


def change_sources(values: dict[str, Any], change: Callable[[str], str]) -> None:
    for section, name in sources_in(values):
        if source := section.get(name):
            section[name] = list(map(change, source)) if isinstance(source, list | tuple) else change(source)


def sources_in(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the section and the name of each key of a dumped config that may hold paths or a Hugging Face id."""
    for key in ("tokenizer.path", *(f"model.{key}" for key in model_class(values["model"]).source_keys)):
        *sections, name = key.split(".")
        yield reduce(lambda parent, part: parent.get(part, {}), sections, values), name


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(config.model_dump(mode="json"))


def _apply(tree: DictConfig, override: str) -> None:
    key, equals, value = override.partition("=")
    if not (key and equals):
        raise HalationError(f"the override {override!r} is not key=value, such as trainer.max_iter=1000")
    try:
        is_list = key.startswith("model.") and re.fullmatch(r"\[.*\]", value) and not os.path.lexists(value)
        is_yaml = is_list or value.startswith(("'", '"')) or (value == "null" and key not in _NEVER_NULL)
        is_yaml |= key == "data.masks" and value.lower() in ("true", "false")
        if (key in (*_PATH_KEYS, *_TEXT_KEYS)) and not is_yaml:
            OmegaConf.update(tree, key, value)  # As YAML, the folder 1.10 would be 1.1.
        else:
            check_depth(value)
            tree.merge_with_dotlist([override])
    except (*PARSE_ERRORS, ValueError) as error:
        raise HalationError(f"cannot apply the override {override!r}: {brief(error)}") from error


def _choose_data(tree: DictConfig, overridden: list[str]) -> None:
    """An override of `data.path` or `data.sources` takes the place of the other in the file."""
    if ("data.sources" in overridden) != ("data.path" in overridden):
        OmegaConf.update(
            tree, *(("data.path", None) if "data.sources" in overridden else ("data.sources", [])), merge=False
        )


def _expand_toml(data: dict[str, Any]) -> None:
    if data["path"] and is_toml(data["path"]):
        data["sources"], notices = read_toml(Path(data.pop("path")))
        for path, reason in notices if is_first_rank() else ():
            log.warning("%s %s.", path, reason)


def _mend_backslashes(tree: DictConfig) -> None:
    """Paths as Windows writes them, unless something has that very name."""
    of_sources = [f"data.sources{place}.{key}" for place in _places(tree, "data.sources") for key in ("path", "masks")]
    for key in (f"{name}{place}" for name in (*_PATH_KEYS, *of_sources) for place in _places(tree, name)):
        path = OmegaConf.select(tree, key, throw_on_resolution_failure=False)
        if not isinstance(path, str) or os.path.lexists(path):
            continue
        if re.search(r"^[A-Za-z]:[\\/]|[\x00-\x1f]", path):
            cause = "a Windows drive letter, or a backslash that YAML's double quotes took for an escape"
            raise HalationError(f"{key}: {path!r} holds {cause}; write this machine's path, with forward slashes")
        if "\\" in path:
            OmegaConf.update(tree, key, path.replace("\\", "/"))


def _places(tree: DictConfig, key: str) -> list[str]:
    value = OmegaConf.select(tree, key, throw_on_resolution_failure=False)
    return [f"[{index}]" for index in range(len(value))] if isinstance(value, ListConfig) else [""]


def _follow_pretrained(tree: DictConfig) -> None:
    """A published model gives its own kind, and its tokenizer unless one is named."""
    model = OmegaConf.select(tree, "model", throw_on_resolution_failure=False)
    if not isinstance(model, DictConfig) or OmegaConf.select(model, TARGET) is not None:
        return  # With a target, the keys belong to the user's class.
    keys: Any = OmegaConf.to_container(model, resolve=True)
    keys.pop(TARGET, None)
    source, kind = keys.get("pretrained"), OmegaConf.select(model, "kind")
    if isinstance(source, str) and "@" in source and is_repository(source) and not is_weight_file(source):
        raise HalationError(f"model.pretrained: {source} names a revision; put that under model.revision")
    readers = (x for x in BUILT_IN_MODELS.values() if issubclass(x, FineTuneConfig) and x.reads_without_index(keys))
    if source == MISSING or not ((family := next(readers, None)) or isinstance(source, str)):
        return
    if kind is None:
        revision = str(keys["revision"]) if keys.get("revision") else None
        model.kind = kind = family.model_fields["kind"].default if family else Pipeline(source, revision).kind
    elif family and model_class({"kind": kind}) is not family:
        raise HalationError(f"model.kind is {kind}, which takes neither single files nor a variant; remove model.kind")
    if OmegaConf.select(tree, "tokenizer.path") is None:
        if family and not OmegaConf.missing_keys(model):
            source = validate(family, keys | {"kind": kind}, ("model",)).home
        OmegaConf.update(tree, "tokenizer.path", source)


def _without_overruled(values: Any) -> Any:
    model = values.get("model")
    return values | {"model": model_class(model).without_overruled(model)} if isinstance(model, dict) else values


def _warn_of_shadowed_preset(config: Config, overrides: list[str]) -> None:
    """A size beats a preset, which surprises whoever names one on the command line over a file that has sizes."""
    named = {override.partition("=")[0].removeprefix("model.") for override in overrides}
    keys = [f"model.{key}=null" for key in config.model.preset_overrides() if key not in named]
    if "preset" in named and keys and is_first_rank():
        log.warning("The config's own sizes override model.preset; to use the preset's, add %s", " ".join(keys))


def _refuse_moved_run(config_path: Path, run_path: Path) -> None:
    holder = RunFolder(config_path.parent)
    if config_path == holder.config and holder.is_claimed() and holder.path.resolve() != run_path.resolve():
        raise HalationError(
            f"{config_path} belongs to the run in {holder.path}, but its job.path_local is {run_path}; "
            f"to resume that run, add job.path_local={holder.path}"
        )


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _read(source: ConfigSource) -> DictConfig:
    if isinstance(source, Config):
        source = source.model_dump(mode="json")
    if not isinstance(source, Mapping):
        return read_config(Path(source))
    try:
        return OmegaConf.create(_plain(source))
    except PARSE_ERRORS as error:
        raise HalationError(f"cannot read the config: {brief(error)}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, DictConfig):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
