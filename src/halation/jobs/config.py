"""One YAML file, then dotted overrides, to a checked config."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halation.config_file import PARSE_ERRORS, brief, check_extent, check_references, read_config
from halation.errors import HalationError
from halation.models.mot.config import overruled_keys
from halation.models.pipeline import Pipeline
from halation.models.wan import WanConfig
from halation.sections import validate
from halation.terminal import is_first_rank
from halation.training.config import Config
from halation.training.run_folder import RunFolder

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

# Each is a folder if there is one of that name, and otherwise a Hugging Face id.
SOURCE_KEYS = (
    "tokenizer.path",
    "model.pretrained",
    "model.language_model",
    "model.text_tokenizer",
    "model.sound.tokenizer",
)
_PATH_KEYS = ("job.path_local", "data.path", "data.cache", *SOURCE_KEYS)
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
    values["data"]["path"] = _absolute(config.data.path)
    values["data"]["cache"] = config.data.cache and _absolute(config.data.cache)
    for *sections, name in (key.split(".") for key in SOURCE_KEYS):
        section = reduce(lambda parent, part: parent.get(part, {}), sections, values)
        if section.get(name) not in (None, "bytes") and Path(local := _absolute(section[name])).exists():
            section[name] = local
    return validate(Config, values)


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(config.model_dump(mode="json"))


def _apply(tree: DictConfig, override: str) -> None:
    key, equals, value = override.partition("=")
    if not (key and equals):
        raise HalationError(f"the override {override!r} is not key=value, such as trainer.max_iter=1000")
    try:
        if key in _PATH_KEYS and not value.startswith(("'", '"')) and (value != "null" or key in _NEVER_NULL):
            OmegaConf.update(tree, key, value)  # As YAML, the folder 1.10 would be 1.1.
        else:
            check_extent(value, key)
            tree.merge_with_dotlist([override])
    except (*PARSE_ERRORS, ValueError) as error:
        raise HalationError(f"cannot apply the override {override!r}: {brief(error)}") from error


def _mend_backslashes(tree: DictConfig) -> None:
    """Paths as Windows writes them, unless something has that very name."""
    for key in _PATH_KEYS:
        path = OmegaConf.select(tree, key, throw_on_resolution_failure=False)
        if not isinstance(path, str) or os.path.lexists(path):
            continue
        if re.search(r"^[A-Za-z]:[\\/]|[\x00-\x1f]", path):
            cause = "a Windows drive letter, or a backslash that YAML's double quotes took for an escape"
            raise HalationError(f"{key}: {path!r} holds {cause}; write this machine's path, with forward slashes")
        if "\\" in path:
            OmegaConf.update(tree, key, path.replace("\\", "/"))


def _follow_pretrained(tree: DictConfig) -> None:
    """A published model gives its own kind, and its tokenizer unless one is named."""
    if not isinstance(source := OmegaConf.select(tree, "model.pretrained", throw_on_resolution_failure=False), str):
        return
    if OmegaConf.select(tree, "model.kind") is None:
        OmegaConf.update(tree, "model.kind", Pipeline(source).kind)
    if OmegaConf.select(tree, "tokenizer.path") is None:
        OmegaConf.update(tree, "tokenizer.path", source)


def _without_overruled(values: Any) -> Any:
    """So that a config for a model from scratch also serves to fine-tune one."""
    model = values.get("model")
    if not (isinstance(model, dict) and (keys := overruled_keys(model))):
        return values
    if is_first_rank():
        start = "pretrained" if model.get("pretrained") else "language_model"
        names = ", ".join(f"model.{key}" for key in keys)
        log.warning("model.%s %s brings its own, so these keys are passed over: %s.", start, model[start], names)
    return values | {"model": {key: model[key] for key in model if key not in keys}}


def _warn_of_shadowed_preset(config: Config, overrides: list[str]) -> None:
    """A size beats a preset, which surprises whoever names one on the command line over a file that has sizes."""
    named = {override.partition("=")[0].removeprefix("model.") for override in overrides}
    if "preset" in named and not isinstance(config.model, WanConfig) and is_first_rank():
        sizes = (key for key in config.model.sizes if key != "patch_size" and key not in named)
        if keys := [f"model.{key}=null" for key in sizes if getattr(config.model, key) is not None]:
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
