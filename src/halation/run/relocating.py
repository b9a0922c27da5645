"""A stored config, once its folder, its base or its tokenizer has moved."""

import os
from pathlib import Path
from typing import Any

from halation.errors import HalationError
from halation.files import rebased
from halation.hub import is_repository
from halation.models.config import FineTuneConfig
from halation.pretrained.pipeline import INDEX_FILE
from halation.pretrained.single_file import is_weight_file
from halation.run.config import Config
from halation.run.reading import change_sources, located
from halation.sections import validate, within_limits


def relocated(values: dict[str, Any], folder: Path, tokenizer: str | None, base: str | None) -> Config:
    """What lay inside the folder has moved with it, and what came from the base has moved with that."""
    within_limits(Config, values)
    model = validate(Config, values).model
    if base and not (isinstance(model, FineTuneConfig) and model.base):
        raise HalationError(f"{folder} was trained from scratch; leave out --base")
    was = values["job"]["path_local"]
    change_sources(values, lambda source: rebased(source, was, folder.absolute()))
    if base and isinstance(model := validate(Config, values).model, FineTuneConfig):
        _move_base(values, model, base)
    values["tokenizer"]["path"] = tokenizer or values["tokenizer"]["path"]
    return validate(Config, values)


def _move_base(values: dict[str, Any], model: FineTuneConfig, base: str) -> None:
    """`base` is a pipeline, a file, two files with a comma between them, or a folder that holds the run's files."""
    section, path, old = values["model"], Path(base).expanduser(), str(model.base)
    files = [model.pretrained] if isinstance(model.pretrained, str) else model.pretrained or []
    if path.is_dir() and not (path / INDEX_FILE).exists() and files and all(map(is_weight_file, files)):
        if lost := [Path(file).name for file in files if not _search(path, file)]:
            raise HalationError(f"--base {base} is no pipeline, and no {lost[0]} is in it; name that file itself")
        change_sources(values, lambda source: (is_weight_file(source) and _search(path, source)) or source)
        return
    parts = [located(part) for part in ([base] if path.exists() else base.split(","))]
    if len(parts) > 1 or is_weight_file(base):
        section["pretrained"] = parts if len(parts) > 1 else parts[0]
    else:
        change_sources(values, lambda source: parts[0] if source in (old, model.home) else source)
        if isinstance(model.pretrained, list):
            section["pretrained"] = parts[0]
        if section.get("revision") and not (is_repository(base) and base == model.home):
            section["revision"] = None


def _search(folder: Path, file: str) -> str | None:
    """ComfyUI's folders of models are often links to other disks."""
    name, seen = Path(file).name, set()
    for parent, children, names in os.walk(folder.absolute(), followlinks=True):
        if name in names:
            return str(Path(parent, name))
        seen.add(Path(parent).resolve())
        children[:] = sorted(child for child in children if Path(parent, child).resolve() not in seen)
    return None
