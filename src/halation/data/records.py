"""Every dataset layout gives a list of these records, before any media file is opened."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halation.media import Source

PROMPTS = "prompts"  # the layout of a file that has captions, and no pictures or video
LAST = "last."  # before an action's column in a robot's state, it stands for the action of the step before


class FrameSpan(NamedTuple):
    """Every `step`th stored frame from `start`, up to but not including `stop`."""

    start: int
    stop: int
    step: int = 1


class Camera(NamedTuple):
    source: Source
    start_s: float


class Episode(NamedTuple):
    """A robot's episode, or a segment of one. Frame k is shown at `start_s + k / fps` in its file."""

    name: str  # for messages, such as "episode 3"
    start_s: float
    fps: float
    actions: np.ndarray  # float32 [frames, D], as stored; row k is taken at frame k
    state: np.ndarray = np.empty((0, 0), np.float32)  # [frames, S]; row k is seen at frame k
    other_cameras: tuple[Camera, ...] = ()
    whole: str = ""  # the name of the episode that a segment is cut from


class RobotSchema(NamedTuple):
    """What `data.robot` chooses of a dataset's features."""

    cameras: list[str]
    state_columns: dict[str, int]  # each with its width
    state_names: list[str]  # one for each of the S values
    relative: list[int | None]  # for each value of an action, the place in the state that it is counted from
    angles: list[str] | None  # the names of values, if the config states them
    recalled: list[int | None]  # for each value of the state, the place in the last action that it repeats
    opening_state: list[float]  # the usual one at an episode's first frame


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    source: Source
    captions: tuple[str, ...] = ()  # A draw takes one of them.
    label: str | None = None  # the name of its class
    part: FrameSpan | Episode | None = None  # of the file; all of it by default
    picture: np.ndarray | None = None  # uint8 [H,W] grey, for a layout that holds pixels and not files
    mask: Source | None = None  # a picture that is white where the loss counts

    @property
    def cameras(self) -> list[Source]:
        others = self.part.other_cameras if isinstance(self.part, Episode) else ()
        return [self.source, *(camera.source for camera in others)]

    @property
    def is_prompt(self) -> bool:
        return self.picture is not None and not self.picture.size


class Note(NamedTuple):
    path: str
    reason: str


class Unusable(Exception):
    """A file, a row or a sample cannot be used. The code that catches this names it, and decides whether to go on."""


class Reading(NamedTuple):
    """The keys of the `data` section that say how a layout is read."""

    encoding: str | None = None
    caption_column: str | None = None
    caption_prefix: str | None = None
    default_caption: str | None = None
    masks: bool | str = False
    frame_folders: bool = False
    fps: float | None = None
    has_shots: bool = False  # whether the model reads a caption's marks of time; it is no key


@dataclass
class Listing:
    layout: str  # its name, for the summary
    reading: Reading = field(default_factory=Reading)
    records: list[Record] = field(default_factory=list)
    skipped: list[Note] = field(default_factory=list)  # files and rows that give no record
    notices: list[Note] = field(default_factory=list)  # warnings on data that is used, such as a Windows-1252 caption
    class_names: list[str] | None = None  # in id order, where the layout fixes them; else the labels found, sorted
    action_names: list[str] = field(default_factory=list)  # one for each of the D columns
    searched: set[str] = field(default_factory=set)  # the folders below which a row's file was sought
    robot: RobotSchema | None = None

    def skip(self, path: Path | Source | str, reason: str) -> None:
        self.skipped.append(Note(str(path), reason))

    def notice(self, path: Path | Source | str, reason: str) -> None:
        self.notices.append(Note(str(path), reason))
