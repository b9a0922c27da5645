"""A sample is a record that has been probed and framed. Each draw reads one view of it."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from halation.data.framing import Framing, Timeline
from halation.data.records import Episode, FrameSpan, Record
from halation.data.scan import Scanned
from halation.errors import HalationError
from halation.geometry import Size
from halation.media import Source, read_at, read_sound, resize_and_crop

TOO_LONG = "its caption has more tokens than the model reads; shorten it, or set data.long_captions=cut"

_VIEW_STREAM = 1000  # distinct from the model's random stream, and from those that pick replacements


class View(NamedTuple):
    """The window, crop and caption that one draw takes from a sample."""

    window: int = 0
    crop: tuple[float, float] = (0.5, 0.5)
    caption: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    record: Record
    file: Scanned
    framing: Framing
    size: Size
    frames: int
    length: int  # the frames available, of which a window takes `frames`
    fault: str = ""  # if set, why the sample is never read and only keeps its place in a run's order
    origin: int = 0  # its source's place in `data.sources`

    @classmethod
    def framed(cls, record: Record, file: Scanned, framing: Framing, origin: int = 0, fault: str = "") -> "Sample":
        length = Timeline(file.probe, record.part, framing.fps).length
        size = framing.size_for(file.probe.width, file.probe.height)
        return cls(record, file, framing, size, framing.frames_for(length), length, fault, origin)

    def with_cuts(self, lengths: Sequence[int]) -> "Sample":
        """Keep so many characters of each caption. A sample that is left without any is never read."""
        captions = tuple(text[:length] for text, length in zip(self.record.captions, lengths, strict=True) if length)
        return replace(self, record=replace(self.record, captions=captions), fault="" if captions else TOO_LONG)

    @property
    def name(self) -> str:
        source, part = self.record.source, self.record.part
        if isinstance(part, FrameSpan):
            return f"{source} (frames {part.start} to {part.stop - 1})"
        return f"{source} ({part.name})" if part else str(source)

    @property
    def files(self) -> list[tuple[Source, Scanned]]:
        """Its pixels come from these."""
        return [(self.record.source, self.file)]

    @property
    def fps(self) -> float:
        return self._timeline.fps if self.frames > 1 else 0.0

    @property
    def starts(self) -> Sequence[int]:
        return self.framing.starts(self.length)

    @property
    def has_sound(self) -> bool:
        return self.file.probe.has_sound and self.frames > 1

    @property
    def action_steps(self) -> int:
        """Actions keep the robot's own rate, because dropping steps would change what the others mean."""
        part = self.record.part
        if not (isinstance(part, Episode) and part.actions.size and self.frames > 1):
            return 0
        return round((self.frames - 1) / self.fps * part.fps)

    @property
    def cut(self) -> list[object]:
        """These values and the file's content determine the pixels of the sample's windows."""
        part = self.record.part
        span = (part.start_s, part.fps, len(part.actions)) if isinstance(part, Episode) else part
        rate = float(self.framing.fps) if self.framing.fps and self.frames > 1 else None
        corrected = ["corrected"] * self.file.probe.corrected  # Other files keep the entries from before corrections.
        return [span, rate, self.frames, list(self.starts), self.size, View().crop, *corrected, *self.further_cut()]

    def further_cut(self) -> list[object]:
        return []

    def start_s(self, view: View) -> float:
        """Return how much of the sample lies before the view."""
        return self.starts[view.window] / self.fps if view.window else 0.0

    def ends(self, count: int) -> list[int]:
        """Return the numbers of `count` frames of a window: its first, and then its last."""
        return [0, self.frames - 1][:count]

    def check_usable(self) -> None:
        if self.fault:
            raise HalationError(f"{self.name}: {self.fault}")

    def view(self, seed: int) -> View:
        captions, windows = self.record.captions or ("",), len(self.starts)
        if len(captions) == windows == 1 and not self.framing.random_crop:
            return View(caption=captions[0])
        window, caption, across, down = np.random.default_rng([seed, _VIEW_STREAM]).random(4).tolist()
        crop = (across, down) if self.framing.random_crop else View().crop
        return View(int(window * windows), crop, captions[int(caption * len(captions))])

    def read(self, view: View, only: Sequence[int] | None = None) -> np.ndarray:
        """Read the view's frames, or `only` some of them, as uint8 [T,H,W,3]."""
        if self.record.is_prompt:
            raise HalationError(f"{self.name} is a prompt, and has no pictures")
        if self.record.picture is not None:
            return resize_and_crop(self.record.picture[..., None].repeat(3, axis=2), self.size, view.crop)[None]
        numbers = self.frame_numbers(view.window)
        return self.read_frames([numbers[frame] for frame in only] if only else numbers, view.crop)

    def frame_numbers(self, window: int) -> Sequence[int]:
        return range(start := self.starts[window], start + self.frames)

    def read_frames(self, numbers: Sequence[int], crop: tuple[float, float]) -> np.ndarray:
        times = list(map(self._timeline.time_of, numbers))
        return read_unchanged(self.record.source, self.file, times, self.size, crop)

    def runs(self, most_pixels: int) -> list[range]:
        """Return the windows in groups that are best read at once, because they overlap or lie close."""
        return [range(window, window + 1) for window in range(len(self.starts))]

    def read_run(self, windows: range, only: Sequence[int] | None = None) -> Sequence[np.ndarray]:
        return [self.read(View(window), only) for window in windows]

    def read_mask(self, view: View) -> np.ndarray:
        """Return uint8 [H,W], which is 255 where the loss counts in full."""
        if self.record.mask is None:
            return np.full(self.size[::-1], 255, np.uint8)
        return read_at(self.record.mask, [0], self.size, view.crop)[0].max(2)

    def read_sound(self, view: View, rate: int, channels: int) -> np.ndarray:
        start_s = self._timeline.start_of(self.starts[view.window])
        return read_sound(self.record.source, start_s, self.frames / self.fps, rate, channels)

    def read_actions(self, view: View) -> np.ndarray | None:
        """Return the actions from the view's first frame up to its last, as [steps, D]. An episode may end sooner."""
        part = self.record.part
        if not (isinstance(part, Episode) and self.action_steps):
            return None
        first = self.step_of(view)
        return part.actions[first : first + self.action_steps]

    def read_state(self, view: View) -> np.ndarray:
        """Return a robot's state in each frame of the view's history, as [history, S]."""
        return np.empty((0, 0), np.float32)

    def step_of(self, view: View) -> int:
        """Return the row of a robot's episode that is shown at the view's start."""
        part = self.record.part
        assert isinstance(part, Episode)
        return math.floor(self.starts[view.window] * part.fps / self.fps + 0.25)

    @property
    def _timeline(self) -> Timeline:
        return Timeline(self.file.probe, self.record.part, self.framing.fps)


def read_unchanged(
    source: Source, file: Scanned, times: Sequence[float], size: Size, crop: tuple[float, float]
) -> np.ndarray:
    clip = read_at(source, times, size, crop)
    if file.has_changed(source):
        raise HalationError(f"cannot read {source}: it has changed since it was scanned")
    return clip


class SampleSequence(Sequence[Sample]):
    """Samples that are made when they are asked for."""

    @abstractmethod
    def at(self, index: int) -> Sample: ...

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return list(map(self.at, chosen)) if isinstance(chosen, range) else self.at(chosen)


class CutSamples(SampleSequence):
    def __init__(self, samples: Sequence[Sample], cuts: dict[int, list[int]]) -> None:
        self._samples, self._cuts = samples, cuts

    def __len__(self) -> int:
        return len(self._samples)

    def at(self, index: int) -> Sample:
        return self._samples[index].with_cuts(self._cuts[index]) if index in self._cuts else self._samples[index]
