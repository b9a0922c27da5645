"""Reading a micro-batch's draws from files or from the cache, with stand-ins for what has gone bad."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from halation.data.batch import Clips, Cost, SoundFormat
from halation.data.cache import DamagedEntry, LatentCache, read_window
from halation.data.dataset import Dataset
from halation.data.draws import Draws, draw
from halation.data.pixels import stacked
from halation.data.samples import Sample, View
from halation.errors import HalationError
from halation.geometry import Size

MAX_BAD_IN_A_ROW = 20

# The frames that this rank needs of the clip at a place among so many, which has that size and length. None is all.
FramesNeeded = Callable[[int, int, Size, int], list[int] | None]

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """One place in a micro-batch."""

    sample: int  # the index of the one that was drawn for it
    seed: int
    counts: bool = True  # A filler that keeps the ranks in step does not.
    attempt: int = 0  # how many samples have proved unreadable in this place
    cached: bool = True  # whether the cache may be tried; once loaded, whether it was used


class Job(NamedTuple):
    slots: list[Slot]
    ends_step: bool = False


class Loaded(NamedTuple):
    job: Job  # with the slots as they turned out
    indices: list[int]  # of the samples that fill them
    captions: list[str]
    clips: Clips  # uint8 [T,H,W,3], of those with frames for this rank
    latents: Clips  # of those that are cached
    actions: list[Tensor | None]
    sounds: list[Tensor | None]
    draws: Draws


class _Item(NamedTuple):
    slot: Slot
    sample: int
    caption: str
    clip: Tensor | None
    latents: Tensor | None
    actions: Tensor | None
    sound: Tensor | None


class Loader(data.Dataset):
    def __init__(
        self,
        dataset: Dataset,
        spares: np.ndarray,
        cache: LatentCache | None,
        sound: SoundFormat | None,
        frames_needed: FramesNeeded,
        costs: Sequence[Cost],
        chances: int,
    ) -> None:
        """`costs` give the length of each sample's noise, and `chances` the uniform draws that come before it."""
        self._dataset, self._spares, self._cache, self._sound = dataset, spares, cache, sound
        self._frames_needed, self._costs, self._chances = frames_needed, costs, chances
        self._reported: set[str] = set()
        alike = defaultdict(list)
        for index in spares:
            alike[dataset.samples[index].size, dataset.samples[index].frames].append(index)
        self._alike = {shape: np.array(indices) for shape, indices in alike.items()}

    def __getitem__(self, job: Job) -> Loaded | HalationError:
        items = []
        for place, slot in enumerate(job.slots):
            if (item := self._first_readable(slot, place, len(job.slots))) is None:
                # Raised in a worker, it would reach the user wrapped in a traceback.
                return HalationError(f"{MAX_BAD_IN_A_ROW} samples in a row in {self._dataset.path} were unreadable")
            items.append(item)
        slots, indices, captions, clips, latents, actions, sounds = map(list, zip(*items, strict=True))
        # Stacked where they can be, because each tensor that leaves a worker costs a file descriptor.
        read, cached = (stacked([value for value in values if value is not None]) for values in (clips, latents))
        draws = draw([slot.seed for slot in slots], self._chances, [self._costs[index].noise for index in indices])
        return Loaded(job._replace(slots=slots), indices, captions, read, cached, actions, sounds, draws)

    def _first_readable(self, slot: Slot, place: int, places: int) -> _Item | None:
        for attempt in range(slot.attempt, MAX_BAD_IN_A_ROW):
            index = self._stand_in(slot, attempt) if attempt else slot.sample
            try:
                return self._read(slot._replace(attempt=attempt), index, place, places)
            except HalationError as error:
                self._report(f"Leaving out a sample: {error}", self._dataset.samples[index].name)
        return None

    def _stand_in(self, slot: Slot, attempt: int) -> int:
        """The seed picks it, so every run and every rank picks the same. One of the same shape costs the same."""
        drawn = self._dataset.samples[slot.sample]
        alike = self._alike.get((drawn.size, drawn.frames), self._spares)
        choices = alike if len(alike) > 1 and attempt <= MAX_BAD_IN_A_ROW // 2 else self._spares
        return int(np.random.default_rng([slot.seed, attempt - 1]).choice(choices))

    def _read(self, slot: Slot, index: int, place: int, places: int) -> _Item:
        sample = self._dataset.samples[index]
        if sample.fault:
            raise HalationError(f"{sample.name}: {sample.fault}")
        view, clip, sound = sample.view(slot.seed), None, None
        latents = self._read_cached(sample, view) if slot.cached else None
        if latents is None and (only := self._frames_needed(place, places, sample.size, sample.frames)) != []:
            clip = torch.from_numpy(sample.read(view, only))
        if self._sound and sample.has_sound:
            sound = torch.from_numpy(sample.read_sound(view, *self._sound))
        actions = None if (steps := sample.read_actions(view)) is None else torch.tensor(steps)
        return _Item(slot._replace(cached=latents is not None), index, view.caption, clip, latents, actions, sound)

    def _read_cached(self, sample: Sample, view: View) -> Tensor | None:
        if self._cache is None:
            return None
        path = self._cache.path(sample)
        try:
            return read_window(path, view.window).latents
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
