"""A rank's micro-batches, read ahead by worker processes."""

import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing import connection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import data

from halation.data.batch import LOSS_MASKS, ROBOT_STATE, Batch
from halation.data.costs import Costs
from halation.data.dataset import Dataset
from halation.data.latents import Clip, MicroBatch
from halation.data.loading import Loaded, Loader, LoadRequest, Slot
from halation.data.order import SampleOrder
from halation.data.packing import pack
from halation.data.pixels import to_pixels
from halation.data.prefetch import prefetched
from halation.errors import HalationError
from halation.parallel.sequence import SequenceGroup
from halation.torch_compat import loader_workers, shut_down_workers
from halation.transfers import to_device

_DYING_S = 5


@dataclass(frozen=True)
class Sharing:
    """These settings split a step's samples among ranks and micro-batches. None of them changes the losses."""

    costs: Costs  # of each sample in the dataset
    token_budget: int | None = None
    micro_batches: int = 1  # the least, on each rank
    rank: int = 0  # the data-parallel rank; a sequence-parallel group counts as one
    ranks: int = 1
    sequence: SequenceGroup = field(default_factory=SequenceGroup)


def _outlive_signals(worker: int) -> None:
    """Ctrl-C and schedulers signal every process, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _loses_a_worker(iterator: Any) -> bool:
    """A dying worker's connections break before PyTorch can tell that it is dead."""
    sentinels = [worker.sentinel for worker in loader_workers(iterator)]
    return bool(sentinels and connection.wait(sentinels, _DYING_S))


def _end_workers(iterator: Any) -> None:
    """Kill the workers. They ignore the SIGTERM that Python sends at exit, so it would wait for ever."""
    if workers := loader_workers(iterator):
        try:
            shut_down_workers(iterator)
        finally:
            for worker in workers:
                worker.kill()


class Batches:
    def __init__(
        self, dataset: Dataset, order: SampleOrder, loader: Loader, sharing: Sharing, workers: int, device: torch.device
    ) -> None:
        self.dataset, self.order = dataset, order
        self._loader, self._sharing, self._workers, self._device = loader, sharing, workers, device

    @property
    def most_pixels(self) -> int:
        """An upper bound on the pixels in one rank's micro-batch."""
        share = self._sharing
        count = -(-self.order.batch_size // (share.ranks * share.micro_batches))
        rows, tokens = self.dataset.columns, share.costs.values[:, 0]
        clips = np.minimum(count, share.token_budget // tokens) if share.token_budget else count
        return (
            int((rows["frames"].astype(np.int64) * rows["width"] * rows["height"] * clips).max()) // share.sequence.size
        )

    def training(self, start: int, stop: int) -> Generator[MicroBatch]:
        """Yield the micro-batches of steps `start` to `stop`. Close the generator to end the workers."""
        jobs = (job for step in range(start, stop) for job in self._step_jobs(step))
        if self._workers or self._device.type == "cpu":
            yield from self._from_loader(jobs)
        else:  # One thread reads and draws the next micro-batch while the main one keeps the device busy.
            yield from map(self._finish, prefetched(self._loader.__getitem__, jobs, threads=1))

    def _from_loader(self, jobs: Iterable[LoadRequest]) -> Iterator[MicroBatch]:
        loader = data.DataLoader(
            self._loader,
            batch_size=None,
            sampler=jobs,
            collate_fn=_unchanged,
            num_workers=self._workers,
            pin_memory=self._device.type != "cpu",
            worker_init_fn=_outlive_signals,
            generator=torch.Generator(),  # Otherwise the loader would draw from the global generator.
        )
        iterator = iter(loader)
        try:
            yield from map(self._finish, iterator)
        except (OSError, EOFError, RuntimeError) as error:
            # The broken connection is met by whichever thread receives the batch, which for a GPU is the pinning one.
            is_cut_off = not isinstance(error, RuntimeError) or "Pin memory thread exited" in str(error)
            if is_cut_off and _loses_a_worker(iterator):
                raise RuntimeError("DataLoader worker exited while it handed over a batch") from error
            raise
        finally:
            _end_workers(iterator)

    def held_out(self) -> Iterator[MicroBatch]:
        draws, batch_size = self.order.held_out, self.order.batch_size
        for start in range(0, len(draws), batch_size):
            slots = [Slot(*draw) for draw in draws[start : start + batch_size]]
            slots += [slots[0]._replace(counts=False)] * (-len(slots) % self._sharing.ranks)
            for job in self._jobs([slot.sample for slot in slots], slots.__getitem__):
                yield self._finish(self._loader[job])

    def _step_jobs(self, step: int) -> list[LoadRequest]:
        samples = self.order.samples(step)
        return self._jobs(samples, lambda place: Slot(samples[place], self.order.seed(step, place)))

    def _jobs(self, samples: list[int], slot_at: Callable[[int], Slot]) -> list[LoadRequest]:
        """All ranks work out the same packs from the samples' costs, and each makes the slots of its own."""
        share = self._sharing
        costs = [share.costs[index] for index in samples]
        packs = pack(costs, share.ranks, share.micro_batches, share.token_budget)[share.rank]
        return [LoadRequest([slot_at(place) for place in places], places is packs[-1]) for places in packs]

    def _finish(self, result: Loaded | HalationError) -> MicroBatch:
        loaded = self._agreed(result)
        slots, samples = loaded.job.slots, list(map(self.dataset.samples.__getitem__, loaded.indices))
        cached = iter(self._moved(loaded.latents))
        clips = self._moved(loaded.clips)
        batch = Batch(
            pixels=to_pixels(clips) if isinstance(clips, Tensor) else [to_pixels(clip) for clip in clips],
            labels=self._moved(torch.from_numpy(self.dataset.labels[loaded.indices]).long()),
            seeds=[slot.seed for slot in slots],
            names=[sample.name for sample in samples],
            captions=loaded.captions,
            starts=loaded.starts,
            fps=[sample.fps for sample in samples],
            actions=[None if steps is None else torch.tensor(steps) for steps in loaded.actions],
            sounds=loaded.sounds,
            draws=loaded.draws.to(self._device),
            extras={LOSS_MASKS: list(self._moved(loaded.masks))} if len(loaded.masks) else {},
        )
        if self.dataset.robot and self.dataset.robot.state_names:
            batch["extras"][ROBOT_STATE] = list(map(torch.tensor, loaded.states))
        if (sources := self.dataset.sources)[0].name:
            batch["sources"] = [sources[sample.origin].name for sample in samples]
        shapes = [
            Clip(sample.size, sample.frames, next(cached) if slot.cached else None, ends)
            for slot, sample, ends in zip(slots, samples, loaded.ends, strict=True)
        ]
        return MicroBatch(batch, shapes, [slot.counts and not slot.attempt for slot in slots], loaded.job.ends_step)

    def _agreed(self, loaded: Loaded | HalationError) -> Loaded:
        """Agree on replacements in a sequence group: its ranks read different frames, so only one may see damage."""
        while not isinstance(loaded, HalationError):
            slots, group = loaded.job.slots, self._sharing.sequence.host_group
            if group is None:
                return loaded
            mine = torch.tensor([[slot.attempt, not slot.cached] for slot in slots])
            bounds = torch.stack([mine, -mine])
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
            if torch.equal(bounds[0], -bounds[1]):
                return loaded
            if not torch.equal(bounds[0], mine):
                furthest = zip(slots, bounds[0].tolist(), strict=True)
                slots = [slot._replace(attempt=attempt, cached=not live) for slot, (attempt, live) in furthest]
                loaded = self._loader[loaded.job._replace(slots=slots)]
        raise loaded

    def _moved(self, values: Any) -> Any:
        if isinstance(values, Tensor):
            return to_device(values, self._device)
        return [to_device(value, self._device) for value in values]


def _unchanged(loaded: Any) -> Any:
    return loaded
