"""`halation.json`: what Halation needs, beside the weights, to sample from an export."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from halation import files
from halation.errors import HalationError, check_format
from halation.models.mot.config import PRESETS
from halation.training.config import Config

FORMAT_VERSION = 1
RECORD_FILE = "halation.json"
INSIDE = "./"  # opens a path from the export's own folder


@dataclass(frozen=True)
class Record:
    step: int
    ema: bool
    adapter: bool
    config: dict[str, Any]
    data: dict[str, Any]  # `DataFacts`
    identity: dict[str, Any]  # fingerprints of the tokenizer, and of an adapter's base
    cfg_scale: float  # the default of `halation sample`

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})


def read_record(folder: Path) -> Record:
    content = files.read_json(path := folder / RECORD_FILE)
    check_format(content.get("format_version"), FORMAT_VERSION, path)
    if missing := [name for name in Record.__annotations__ if name not in content]:
        raise HalationError(f"{path} has no {missing[0]}; export the run again")
    return Record(**{name: content[name] for name in Record.__annotations__})


def portable_config(config: Config, folder: Path, adapter: bool) -> dict[str, Any]:
    """The config that opens the export in `folder`. The only path from outside it is that of an adapter's base."""
    private: Any = {"job": {"path_local"}, "data": {"path", "cache"}, "loggers": True, "callbacks": True}
    values = config.model_dump(mode="json", exclude=private)
    model = values["model"]
    values["tokenizer"]["path"] = f"{INSIDE}vae" if (folder / "vae").is_dir() else config.pretrained
    if model.get("sound", {}).get("tokenizer"):
        model["sound"]["tokenizer"] = f"{INSIDE}sound_tokenizer"
    if model["kind"] != "dit" and not adapter:
        now_in_folder = {"lora", "language_model", "text_tokenizer", "preset", *PRESETS["small"]}
        values["model"] = {key: model[key] for key in model if key not in now_in_folder} | {"pretrained": INSIDE}
    return values


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
