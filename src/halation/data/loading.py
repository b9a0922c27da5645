"""Read a micro-batch's samples from their files or from the cache, and replace those that are unreadable."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from halation.data.batch import Clips, SoundFormat
from halation.data.cache import DamagedEntry, LatentCache, WindowCache, read_window
from halation.data.costs import Costs
from halation.data.dataset import Dataset
from halation.data.end_frames import EndFrames, Ends
from halation.data.pixels import stacked
from halation.data.rng import SampleRNG, draw
from halation.data.samples import Sample, View
from halation.errors import HalationError
from halation.geometry import Size

MAX_BAD_IN_A_ROW = 20

# Given a clip's place, the number of places, its size and its length, it returns this rank's frames, or None for all.
FramesNeeded = Callable[[int, int, Size, int], list[int] | None]

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """One place in a micro-batch."""

    sample: int  # the index of the sample that was drawn for it
    seed: int
    counts: bool = True  # It is False for padding that only keeps the ranks in step.
    attempt: int = 0  # how many samples have proved unreadable in this place
    cached: bool = True  # whether the cache may be tried; once loaded, whether it was used


class LoadRequest(NamedTuple):
    slots: list[Slot]
    ends_step: bool = False


class Loaded(NamedTuple):
    job: LoadRequest  # with the slots as they turned out
    indices: list[int]  # of the samples that fill them
    captions: list[str]
    starts: list[float]  # seconds
    clips: Clips  # uint8 [T,H,W,3], of those with frames for this rank
    latents: Clips  # of those that are cached
    actions: list[np.ndarray | None]  # An array leaves a worker without a file descriptor.
    states: list[np.ndarray]
    sounds: list[Tensor | None]
    ends: list[Ends | None]
    masks: Clips  # uint8 [H,W], of all samples if any source has masks
    draws: SampleRNG


class _Item(NamedTuple):
    slot: Slot
    sample: int
    caption: str
    start: float
    clip: Tensor | None
    latents: Tensor | None
    actions: np.ndarray | None
    state: np.ndarray
    sound: Tensor | None
    ends: Ends | None
    mask: Tensor | None


class Loader(data.Dataset):
    def __init__(
        self,
        dataset: Dataset,
        spares: np.ndarray,
        cache: LatentCache | None,
        sound: SoundFormat | None,
        frames_needed: FramesNeeded,
        costs: Costs,
        chances: int,
        ends: EndFrames | None = None,
        blank: Callable[[Size, int], Tensor] | None = None,
    ) -> None:
        """`costs` give the length of each sample's noise, and `chances` the uniform draws that come before it.

        With `blank`, which gives latents for a size and a length, no pixels are read.
        """
        self._blank = blank
        self._dataset, self._cache, self._sound = dataset, cache, sound
        self._spares = spares[~np.isin(spares, dataset.too_long)]
        self._alike: dict[object, np.ndarray] = {}
        self._is_masked = any(each.reading.masks for each in dataset.sources)
        if not len(self._spares):
            raise HalationError("every caption that is left to train on is too long; set data.long_captions=cut")
        self._frames_needed, self._costs, self._chances, self._ends = frames_needed, costs, chances, ends
        self._reported: set[str] = set()

    def __getitem__(self, job: LoadRequest) -> Loaded | HalationError:
        items = []
        for place, slot in enumerate(job.slots):
            if (item := self._first_readable(slot, place, len(job.slots))) is None:
                # The error is returned: if a worker raised it, the user would see it inside a traceback.
                return HalationError(f"{MAX_BAD_IN_A_ROW} samples in a row in {self._dataset.path} were unreadable")
            items.append(item)
        slots, indices, captions, starts, clips, latents, *others, masks = map(list, zip(*items, strict=True))
        # Tensors are stacked if possible, because each one that leaves a worker costs a file descriptor.
        read, cached, masked = (stacked([x for x in values if x is not None]) for values in (clips, latents, masks))
        draws = draw([slot.seed for slot in slots], self._chances, [self._costs[index].noise for index in indices])
        (actions, states, sounds, ends), job = others, job._replace(slots=slots)
        return Loaded(job, indices, captions, starts, read, cached, actions, states, sounds, ends, masked, draws)

    def _first_readable(self, slot: Slot, place: int, places: int) -> _Item | None:
        for attempt in range(slot.attempt, MAX_BAD_IN_A_ROW):
            index = self._stand_in(slot, attempt) if attempt else slot.sample
            try:
                return self._read(slot._replace(attempt=attempt), index, place, places)
            except HalationError as error:
                self._report(f"Leaving out a sample: {error}", self._dataset.samples[index].name)
        return None

    def _stand_in(self, slot: Slot, attempt: int) -> int:
        """Pick a replacement by seed, so that all ranks agree. The same shape and source keep the cost and mix."""
        shapes, origins = self._dataset.shapes, self._dataset.columns["origin"]
        if (kind := (shapes[slot.sample], origins[slot.sample])) not in self._alike:
            self._alike[kind] = self._spares[(shapes[self._spares] == kind[0]) & (origins[self._spares] == kind[1])]
        alike = self._alike[kind]
        choices = alike if len(alike) > 1 and attempt <= MAX_BAD_IN_A_ROW // 2 else self._spares
        return int(np.random.default_rng([slot.seed, attempt - 1]).choice(choices))

    def _read(self, slot: Slot, index: int, place: int, places: int) -> _Item:
        sample = self._dataset.samples[index]
        sample.check_usable()
        view, clip, sound = sample.view(slot.seed), None, None
        if self._blank:
            latents: Tensor | None = self._blank(sample.size, sample.frames)
        else:
            latents = self._read_cached(self._cache, sample, view) if slot.cached else None
        ends = self._read_ends(self._ends, sample, view, cached=latents is not None) if self._ends else None
        if ends and ends.latents is None:
            latents = None  # A sequence group agrees on one flag, so both are cached or both are encoded.
        if latents is None and (only := self._frames_needed(place, places, sample.size, sample.frames)) != []:
            clip = torch.from_numpy(sample.read(view, only))
        if self._sound and sample.has_sound:
            sound = torch.from_numpy(sample.read_sound(view, *self._sound))
        robot = sample.read_actions(view), sample.read_state(view)
        mask = torch.from_numpy(sample.read_mask(view)) if self._is_masked else None
        slot = slot._replace(cached=latents is not None)
        return _Item(slot, index, view.caption, sample.start_s(view), clip, latents, *robot, sound, ends, mask)

    def _read_ends(self, given: EndFrames, sample: Sample, view: View, cached: bool) -> Ends:
        latents = self._read_cached(given.latents, sample, view) if cached else None
        features = self._read_cached(given.features, sample, view)
        lacks_any = latents is None or (given.encoder and features is None)
        return Ends(
            torch.from_numpy(sample.read(view, given.numbers(sample))) if lacks_any else None, latents, features
        )

    def _read_cached(self, cache: WindowCache | None, sample: Sample, view: View) -> Tensor | None:
        if cache is None:
            return None
        path = cache.path(sample)
        try:
            return read_window(path, view.window)[0]
        except HalationError as error:
            self._report(f"{error}; {sample.name} is read from its file until the next start.", str(path))
            if isinstance(error, DamagedEntry):
                with suppress(OSError):
                    path.unlink()  # A start reads only the entries' headers, and would not see this damage.
            return None

    def _report(self, message: str, subject: str) -> None:
        if subject not in self._reported:
            self._reported.add(subject)
            log.warning("%s", message)
