"""Micro-batches, read ahead by worker processes."""

import logging
import signal
from collections.abc import Generator, Iterator
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from halation.data.config import DataConfig
from halation.data.dataset import Dataset
from halation.data.order import Draw, SampleOrder
from halation.errors import HalationError

_MAX_BAD_IN_A_ROW = 20

_Loaded = tuple[Tensor, Tensor, list[int]]  # uint8 clips, labels, seeds

log = logging.getLogger(__name__)


class Batch(TypedDict):
    pixels: Tensor  # float32 [B,3,T,H,W] in [-1, 1]
    labels: Tensor  # [B]
    seeds: list[int]  # the only source of each sample's random numbers


def to_pixels(clips: Tensor) -> Tensor:
    """uint8 [B,T,H,W,3] as the tokenizer takes it."""
    return clips.movedim(-1, 1) / 127.5 - 1


def to_pictures(images: Tensor) -> np.ndarray:
    """[...,3,H,W] in [0, 1] as uint8 [...,H,W,3]."""
    return (images.float() * 255).round().clamp(0, 255).to(torch.uint8).movedim(-3, -1).cpu().numpy()


class _Reader(data.Dataset):
    def __init__(self, dataset: Dataset, config: DataConfig) -> None:
        self._dataset, self._config = dataset, config
        self._reported: set[int] = set()

    def read(self, index: int) -> np.ndarray | None:
        """Some damage shows only on decoding. It is reported once."""
        try:
            return self._dataset.read(index, self._config.size, self._config.frames)
        except HalationError as error:
            if index not in self._reported:
                self._reported.add(index)
                log.warning("Leaving out a sample: %s", error)
            return None

    def collate(self, samples: list[tuple[int, int, np.ndarray]]) -> _Loaded:
        indices, seeds, clips = zip(*samples, strict=True)
        return torch.from_numpy(np.stack(clips)), torch.from_numpy(self._dataset.labels[list(indices)]), list(seeds)


class _TrainingReader(_Reader):
    def __init__(self, dataset: Dataset, config: DataConfig, spares: np.ndarray) -> None:
        super().__init__(dataset, config)
        self._spares = spares

    def __getitem__(self, draws: list[Draw]) -> _Loaded | HalationError:
        samples = []
        for index, seed in draws:
            for attempt in range(_MAX_BAD_IN_A_ROW):
                if (clip := self.read(index)) is not None:
                    samples.append((index, seed, clip))
                    break
                # The seed picks the stand-in, so a resumed run picks the same one.
                index = int(np.random.default_rng([seed, attempt]).choice(self._spares))
            else:
                # Raised in a worker, it would reach the user wrapped in a traceback.
                return HalationError(f"{_MAX_BAD_IN_A_ROW} samples in a row in {self._config.path} were unreadable")
        return self.collate(samples)


def _outlive_signals(worker: int) -> None:
    """Ctrl-C and schedulers signal every process, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _end_workers(iterator: Any) -> None:
    """Left to itself, Python would send them SIGTERM at exit and then wait for ever."""
    if workers := getattr(iterator, "_workers", ()):
        try:
            iterator._shutdown_workers()
        finally:
            for worker in workers:
                worker.kill()


class Batches:
    def __init__(
        self, dataset: Dataset, config: DataConfig, seed: int, accumulation: int, device: torch.device
    ) -> None:
        total = config.global_batch_size
        if total % accumulation:
            divisors = ", ".join(str(count) for count in range(1, total + 1) if total % count == 0)
            raise HalationError(
                f"trainer.grad_accum_iter is {accumulation}, which does not divide data.global_batch_size {total}; "
                f"use one of {divisors}"
            )
        self.dataset = dataset
        self.order = SampleOrder(len(dataset), config.held_out, total, seed)
        self._config, self._device, self._micro_batch = config, device, total // accumulation
        self._held_out_reader = _Reader(dataset, config)

    def training(self, start: int, stop: int) -> Generator[Batch]:
        """The micro-batches of steps `start` to `stop`. Close it to end the workers."""
        loader = data.DataLoader(
            _TrainingReader(self.dataset, self._config, self.order.training),
            batch_size=None,
            sampler=(part for step in range(start, stop) for part in self._split(self.order.draws(step))),
            num_workers=self._config.num_workers,
            pin_memory=self._device.type == "cuda",
            worker_init_fn=_outlive_signals,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        iterator = iter(loader)
        try:
            for loaded in iterator:
                if isinstance(loaded, HalationError):
                    raise loaded
                yield self._to_device(loaded)
        finally:
            _end_workers(iterator)

    def held_out(self) -> Iterator[Batch]:
        reader = self._held_out_reader
        for draws in self._split(self.order.held_out):
            if samples := [(index, seed, clip) for index, seed in draws if (clip := reader.read(index)) is not None]:
                yield self._to_device(reader.collate(samples))

    def _split(self, draws: list[Draw]) -> list[list[Draw]]:
        return [draws[start : start + self._micro_batch] for start in range(0, len(draws), self._micro_batch)]

    def _to_device(self, loaded: _Loaded) -> Batch:
        clips, labels, seeds = loaded
        pixels = to_pixels(clips.to(self._device, non_blocking=True))
        return Batch(pixels=pixels, labels=labels.to(self._device, non_blocking=True), seeds=seeds)
