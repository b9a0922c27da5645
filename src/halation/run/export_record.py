"""`halation.json`: what Halation needs, beside the weights, to sample from an export."""

from dataclasses import asdict, dataclass
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from halation import files
from halation.data.batch import DataFacts
from halation.errors import HalationError, check_format
from halation.models.exporter import INSIDE, Exporter
from halation.pretrained.writing import write_json
from halation.run.config import Config
from halation.training.state import TOKENIZER_KEY

FORMAT_VERSION = 1
RECORD_FILE = "halation.json"
# These keys came after the format, and are left out at their defaults, so that earlier releases open what they can.
_LATER_KEYS = {
    "model": (
        "variant",
        "expert",
        "revision",
        "text_encoder",
        "image_encoder",
        "quantize",
        "offload",
        "chunk_tokens",
        "causal",
    ),
    "optimizer": ("kind",),
    "data": ("caption_prefix", "default_caption", "caption_column", "long_captions"),
    "data.robot": ("cameras", "state", "relative", "angles", "history", "stride"),
}


@dataclass(frozen=True)
class ExportRecord:
    step: int
    ema: bool
    adapter: bool
    config: dict[str, Any]
    data: dict[str, Any]  # `DataFacts`
    identity: dict[str, Any]  # fingerprints of the tokenizer, and of an adapter's base
    cfg_scale: float  # the default of `halation sample`

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})


def read_record(folder: Path) -> ExportRecord:
    content = files.read_json(path := folder / RECORD_FILE)
    check_format(content.get("format_version"), FORMAT_VERSION, path)
    if missing := [name for name in ExportRecord.__annotations__ if name not in content]:
        raise HalationError(f"{path} has no {missing[0]}; export the run again")
    try:
        record = TypeAdapter(ExportRecord).validate_python(content)
        TypeAdapter(DataFacts).validate_python(record.data)
    except ValidationError as error:
        raise HalationError(f"{path} is damaged at {error.errors()[0]['loc'][0]}; export the run again") from None
    if TOKENIZER_KEY not in record.identity:
        raise HalationError(f"{path} is damaged, as it does not know its tokenizer; export the run again")
    return record


def portable_config(config: Config, exporter: Exporter, folder: Path, adapter: bool) -> dict[str, Any]:
    """Return the config that opens the export in `folder`. Its only paths from outside are of an adapter's base."""
    of_files = {"path", "sources", "cache", "masks", "encoding", "frame_folders", "allow_changes"}
    private: Any = {"job": {"path_local"}, "data": of_files, "optimizer": {"lr_multipliers"}}
    values = config.model_dump(mode="json", exclude=private | {"objective": True, "loggers": True, "callbacks": True})
    for name, keys in _LATER_KEYS.items():
        stated = attrgetter(name)(config).model_dump(exclude_defaults=True)
        section = reduce(getitem, name.split("."), values)
        for key in (section.keys() & keys) - stated.keys():
            del section[key]
    values["tokenizer"]["path"] = f"{INSIDE}vae" if (folder / "vae").is_dir() else config.tokenizer.path
    return values | {"model": exporter.portable_section(values["model"], adapter)}
