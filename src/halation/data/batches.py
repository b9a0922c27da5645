"""Micro-batches, read ahead by worker processes."""

import logging
import signal
from collections.abc import Generator, Iterable, Iterator
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from halation.data.config import DataConfig
from halation.data.dataset import Dataset
from halation.data.order import Draw, SampleOrder
from halation.errors import HalationError

_MAX_BAD_IN_A_ROW = 20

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
    def __init__(self, dataset: Dataset, config: DataConfig, spares: np.ndarray) -> None:
        self._dataset, self._config, self._spares = dataset, config, spares
        self._reported: set[int] = set()

    def __getitem__(self, draws: list[Draw]) -> tuple[Tensor, Tensor, list[int]] | HalationError:
        try:
            indices, clips = zip(*(self._read(index, seed) for index, seed in draws), strict=True)
        except HalationError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.
        labels = self._dataset.labels[list(indices)]
        return torch.from_numpy(np.stack(clips)), torch.from_numpy(labels), [seed for _, seed in draws]

    def _read(self, index: int, seed: int) -> tuple[int, np.ndarray]:
        """Some damage shows only on decoding. The seed picks the stand-in, so a resumed run picks the same one."""
        for attempt in range(_MAX_BAD_IN_A_ROW):
            try:
                return index, self._dataset.read(index, self._config.size, self._config.frames)
            except HalationError as error:
                reason = str(error)
            if index not in self._reported:
                self._reported.add(index)
                log.warning("Using another sample in place of a bad one: %s", reason)
            index = int(np.random.default_rng([seed, attempt]).choice(self._spares))
        raise HalationError(f"{_MAX_BAD_IN_A_ROW} samples in a row were unreadable; the last: {reason}")


def _outlive_signals(worker: int) -> None:
    """Ctrl-C and schedulers signal every process, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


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

    def training(self, start: int, stop: int) -> Generator[Batch]:
        """The micro-batches of steps `start` to `stop`. Close it to end the workers."""
        draws = (part for step in range(start, stop) for part in self._split(self.order.draws(step)))
        return self._load(draws, self.order.training, self._config.num_workers)

    def held_out(self) -> Iterator[Batch]:
        spares = np.array([index for index, _ in self.order.held_out])
        return self._load(self._split(self.order.held_out), spares, workers=0)

    def _split(self, draws: list[Draw]) -> list[list[Draw]]:
        return [draws[start : start + self._micro_batch] for start in range(0, len(draws), self._micro_batch)]

    def _load(self, draws: Iterable[list[Draw]], spares: np.ndarray, workers: int) -> Generator[Batch]:
        loader = data.DataLoader(
            _Reader(self.dataset, self._config, spares),
            batch_size=None,
            sampler=draws,
            num_workers=workers,
            pin_memory=self._device.type == "cuda",
            worker_init_fn=_outlive_signals,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        for loaded in loader:
            if isinstance(loaded, HalationError):
                raise loaded
            clips, labels, seeds = loaded
            pixels = to_pixels(clips.to(self._device, non_blocking=True))
            yield Batch(pixels=pixels, labels=labels.to(self._device, non_blocking=True), seeds=seeds)
