"""Samples of a robot's episodes: several cameras side by side, and a chunk of actions at every step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from halation.data.framing import Chunking, Framing, Timeline
from halation.data.records import Episode, Record
from halation.data.samples import Sample, View, read_unchanged
from halation.data.scan import Scanned
from halation.errors import HalationError
from halation.geometry import Size
from halation.media import Source


@dataclass(frozen=True, slots=True, eq=False)
class TiledSample(Sample):
    """Its `size` is that of all cameras together."""

    other_files: tuple[Scanned, ...] = ()

    @property
    def episode(self) -> Episode:
        return cast(Episode, self.record.part)

    @property
    def files(self) -> list[tuple[Source, Scanned]]:
        return list(zip(self.record.cameras, (self.file, *self.other_files), strict=True))

    @property
    def camera_size(self) -> Size:
        return Size(self.size.width // (1 + len(self.other_files)), self.size.height)

    def further_cut(self) -> list[object]:
        return [
            [file.digest or [file.head, file.stamp], file.probe.corrected, camera.start_s]
            for file, camera in zip(self.other_files, self.episode.other_cameras, strict=True)
        ]

    def timelines(self) -> list[Timeline]:
        starts = [self.episode.start_s, *(camera.start_s for camera in self.episode.other_cameras)]
        return [
            Timeline(file.probe, self.episode._replace(start_s=start_s), self.framing.fps)
            for (_, file), start_s in zip(self.files, starts, strict=True)
        ]

    def read_frames(self, numbers: Sequence[int], crop: tuple[float, float]) -> np.ndarray:
        clips = [
            read_unchanged(source, file, list(map(timeline.time_of, numbers)), self.camera_size, crop)
            for (source, file), timeline in zip(self.files, self.timelines(), strict=True)
        ]
        return np.concatenate(clips, axis=2)


@dataclass(frozen=True, slots=True, eq=False)
class ChunkSample(TiledSample):
    """A window's start is its present frame. Before the episode and after it, the first and the last frame repeat."""

    @property
    def chunking(self) -> Chunking:
        return cast(Chunking, self.framing.chunking)

    @property
    def fps(self) -> float:
        return self.framing.fps or self.episode.fps

    @property
    def starts(self) -> Sequence[int]:
        return range(0, self.length, self.chunking.stride)

    @property
    def has_sound(self) -> bool:
        return False

    @property
    def action_steps(self) -> int:
        return round((cast(int, self.framing.frames) - self.chunking.history) / self.fps * self.episode.fps)

    @property
    def lags(self) -> list[int]:
        """How many of the robot's steps each frame of the history lies before the present one."""
        return [round(back * self.episode.fps / self.fps) for back in reversed(range(self.chunking.history))]

    def further_cut(self) -> list[object]:
        return [*TiledSample.further_cut(self), self.chunking.history, float(self.fps)]

    def frame_numbers(self, window: int) -> Sequence[int]:
        first = self.starts[window] - self.chunking.history + 1
        return [min(max(number, 0), self.length - 1) for number in range(first, first + self.frames)]

    def runs(self, most_pixels: int) -> list[range]:
        windows, count = range(len(self.starts)), max(most_pixels // (self.frames * math.prod(self.size)), 1)
        return [windows[first : first + count] for first in windows[::count]]

    def read_run(self, windows: range, only: Sequence[int] | None = None) -> Sequence[np.ndarray]:
        wanted = np.array([self.frame_numbers(window) for window in windows])[:, only or slice(None)]
        numbers, places = np.unique(wanted, return_inverse=True)
        return list(self.read_frames(numbers.tolist(), View().crop)[places.reshape(wanted.shape)])

    def read_state(self, view: View) -> np.ndarray:
        return self.episode.state[np.maximum(self.step_of(view) - np.array(self.lags), 0)]


def episode_sample(record: Record, files: Sequence[Scanned], framing: Framing, origin: int) -> Sample:
    """`files` are those of the record's cameras. Each is cut to the size that the first one's shape chooses."""
    plain, chunking = Sample.framed(record, files[0], framing, origin), framing.chunking
    if not chunking and len(files) == 1:
        return plain
    frames = plain.frames
    if chunking:
        frames = cast(int, framing.frames) if chunking.has_future else chunking.history
    size = Size(plain.size.width * len(files), plain.size.height)
    kind = ChunkSample if chunking else TiledSample
    sample = kind(record, files[0], framing, size, frames, plain.length, "", origin, tuple(files[1:]))
    sample.timelines()  # Each refuses a video that ends too soon.
    if chunking and chunking.history > 1 and abs((steps := sample.episode.fps / sample.fps) - round(steps)) > 1e-6:
        raise HalationError(f"a history needs a data.fps that divides the robot's rate, {sample.episode.fps:g} Hz")
    if chunking and not sample.action_steps:
        raise HalationError(f"a window at {sample.fps:g} fps spans none of its actions; raise data.frames")
    return sample
