"""The `data` section."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    StrictBool,
    model_validator,
)

from halation.data.framing import DEFAULT_WINDOWS, Framing
from halation.data.readers import RobotConfig
from halation.data.readers.captions import MAX_CAPTION_CHARS
from halation.data.records import Reading
from halation.data.sources import DataSource
from halation.decoding import check_encoding
from halation.errors import HalationError
from halation.geometry import Size, check_frames, parse_resolutions
from halation.limits import MAX_BATCH, MAX_CLIP_FRAMES, MAX_FACTOR, MAX_FPS, MAX_SAMPLES, MAX_WORKERS
from halation.sections import Section

LongCaptions = Literal["skip", "cut"]

MAX_SOURCES = 1000


def _read_size(value: Any) -> Size | str:
    """Return a single size as a `Size`, and a tier or several sizes as text."""
    texts = value if isinstance(value, list) else str(value).split(",")
    sizes = parse_resolutions(texts)
    return sizes[0] if len(sizes) == 1 else ",".join(str(text).strip() for text in texts)


_Sizes = Annotated[Size | str, PlainValidator(_read_size), PlainSerializer(str)]
_Frames = Annotated[int, Field(le=MAX_CLIP_FRAMES), AfterValidator(check_frames)]
_Text = Annotated[str, Field(min_length=1, max_length=MAX_CAPTION_CHARS)]
_Weight = Annotated[float, Field(gt=0, le=MAX_FACTOR)]


class SourceConfig(Section):
    """An item of `data.sources`. What it leaves out comes from the `data` section."""

    path: str = Field(min_length=1)
    repeats: _Weight | None = None
    weight: _Weight | None = None
    size: _Sizes | None = None
    frames: _Frames | None = None
    caption_prefix: str | None = Field(default=None, max_length=MAX_CAPTION_CHARS)
    caption_column: _Text | None = None
    masks: StrictBool | _Text | None = None
    frame_folders: bool | None = None


class DataConfig(Section):
    path: str | None = Field(default=None, min_length=1)
    sources: list[SourceConfig] = Field(default=[], max_length=MAX_SOURCES)
    size: _Sizes = Size(256, 256)
    frames: _Frames = 1
    fps: float | None = Field(default=None, gt=0, le=MAX_FPS)
    windows: PositiveInt | None = Field(default=DEFAULT_WINDOWS, le=MAX_SAMPLES)
    crop: Literal["center", "random"] = "center"
    cache: str | None = Field(default=None, min_length=1)
    caption_prefix: str | None = Field(default=None, max_length=MAX_CAPTION_CHARS)
    default_caption: _Text | None = None
    caption_column: _Text | None = None
    long_captions: LongCaptions = "skip"
    encoding: Annotated[str, AfterValidator(check_encoding)] | None = None
    masks: StrictBool | _Text = False
    frame_folders: bool = False
    allow_changes: bool = False
    robot: RobotConfig = RobotConfig()
    global_batch_size: PositiveInt = Field(default=32, le=MAX_BATCH)
    num_workers: NonNegativeInt = Field(default=0, le=MAX_WORKERS)
    # samples; by default 5% of them, and at most 256
    held_out: NonNegativeInt | None = Field(default=None, le=MAX_SAMPLES)

    @property
    def framing(self) -> Framing:
        return Framing(_buckets(self.size), self.frames, self.fps, self.windows, self.crop == "random")

    @property
    def most_frames(self) -> int:
        return max(source.frames or self.frames for source in self.listed)

    @property
    def listed(self) -> list[SourceConfig]:
        """These are `sources`, or `path` as the only one."""
        return self.sources or [SourceConfig(path=str(self.path))]

    def to_sources(self) -> list[DataSource]:
        """Return each source with all its settings."""
        found: list[DataSource] = []
        is_weighted = any(source.weight for source in self.sources)
        for each in self.listed:
            framing = replace(self.framing, buckets=_buckets(each.size or self.size), frames=each.frames or self.frames)
            own = {key: value for key, value in each if value is not None}
            reading = Reading(*(own.get(key, getattr(self, key)) for key in Reading._fields[:-1]))
            name = _unused_name(Path(each.path), [source.name for source in found]) if self.sources else ""
            weight = (each.weight or 1) if is_weighted else None
            found.append(DataSource(Path(each.path), framing, reading, name, each.repeats or 1, weight))
        return found

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.path or self.sources):
            raise HalationError("data.path: this key is required, unless data.sources lists the datasets")
        if self.path and self.sources:
            raise HalationError("data.sources takes the place of data.path; remove one of the two")
        if any(source.weight for source in self.sources) and any(source.repeats for source in self.sources):
            raise HalationError("data.sources has both a weight and repeats; give all sources the one or the other")
        if self.cache and not self.framing.is_fixed:
            raise ValueError("a cache holds fixed windows and crops; it needs crop: center, and a number for windows")
        return self


def _buckets(size: Size | str) -> tuple[Size, ...]:
    return tuple(parse_resolutions(str(size).split(",")))


def _unused_name(path: Path, taken: list[str]) -> str:
    """A source is named after its folder, which for `metadata.csv` is the folder that holds it."""
    name = re.sub(r"[^\w.-]+", "_", path.parent.name if path.stem.lower() == "metadata" else path.name) or "data"
    return next(
        each
        for number in range(1, len(taken) + 2)
        if (each := name if number == 1 else f"{name}_{number}") not in taken
    )
