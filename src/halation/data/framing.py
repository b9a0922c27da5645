"""Choose a sample's bucket, frame times and windows. This is arithmetic alone, and reads no file."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from halation.data.records import Episode, FrameSpan
from halation.errors import HalationError
from halation.geometry import Size, round_down, trim_frames
from halation.media import Probe

DEFAULT_WINDOWS = 32

_STAMP_ROUNDING_S = 1e-3


class Chunking(NamedTuple):
    """How a robot's episodes are framed for a policy."""

    history: int = 1  # the frames of a window up to the present one
    stride: int = 1
    has_future: bool = True  # whether the frames after the present one are read


@dataclass(frozen=True)
class Framing:
    buckets: tuple[Size, ...] = ()  # if empty, each file keeps its own size
    frames: int | None = None  # an upper bound
    fps: float | None = None  # None for the frames as they are stored
    windows: int | None = DEFAULT_WINDOWS  # the most that a clip offers; None for one at every frame
    random_crop: bool = False
    multiple: int = 1  # the sides of a sample are rounded down to a multiple of this
    chunking: Chunking | None = None

    @property
    def is_fixed(self) -> bool:
        """Whether a sample has few enough views to cache them."""
        return self.windows is not None and not self.random_crop

    def size_for(self, width: int, height: int) -> Size:
        """Return the bucket of the nearest aspect ratio, and among equals the one of the nearest area."""

        def distance(bucket: Size) -> tuple[float, float]:
            across, down = math.log(bucket.width / width), math.log(bucket.height / height)
            return round(abs(across - down), 9), abs(across + down)

        return round_down(min(self.buckets or [Size(width, height)], key=distance), self.multiple)

    def frames_for(self, length: int) -> int:
        return trim_frames(min(length, self.frames or length))

    def starts(self, length: int) -> list[int] | range:
        """Return each window's first frame. Windows lie about back to back, and span the whole clip."""
        frames = self.frames_for(length)
        if frames == 1:
            return [0]
        if self.windows is None:
            return range(length - frames + 1)
        count = min((2 * length + frames) // (2 * frames), self.windows)
        return [index * (length - frames) // max(count - 1, 1) for index in range(count)]


class Timeline:
    """The frames of a record, at the requested frame rate."""

    def __init__(self, probe: Probe, part: FrameSpan | Episode | None, fps: float | None) -> None:
        self._probe, self._stored = probe, range(0)
        if isinstance(part, Episode):
            last = len(part.actions) - 1
            # The origin is a quarter of a frame late, so that rounded timestamps never pick the frame before.
            self._origin_s, self.fps = part.start_s + 0.25 / part.fps, fps or part.fps
            self.length = math.floor(last * self.fps / part.fps + 1e-9) + 1
            if (end_s := self._origin_s + last / part.fps) >= probe.seconds:
                raise HalationError(f"{part.name} runs to {end_s:.2f} s, but the video ends at {probe.seconds:.2f} s")
            return
        start, stop, step = part or (0, probe.frames, 1)
        if start >= probe.frames:
            raise HalationError(f"its window starts at frame {start}, but it has {probe.frames} frames")
        stop = min(stop, probe.frames)
        if fps is None or probe.frames == 1:
            self._stored = range(start, stop, step)
            self.length = len(self._stored)
            self.fps = probe.frames / probe.seconds / step if probe.seconds else 0.0
        elif (start, stop) == (0, probe.frames):
            self._origin_s, self.length, self.fps = 0.0, probe.count_at(fps), fps
        else:
            self._origin_s, self.fps = probe.start_of(start), fps
            self.length = max(math.ceil((probe.start_of(stop) - self._origin_s - 2 * _STAMP_ROUNDING_S) * fps), 1)

    def time_of(self, frame: int) -> float:
        """Return a time in the file at which that frame is on screen."""
        return self._probe.time_of(self._stored[frame]) if self._stored else self._origin_s + frame / self.fps

    def start_of(self, frame: int) -> float:
        return self._probe.start_of(self._stored[frame]) if self._stored else self.time_of(frame)
