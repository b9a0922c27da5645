"""What the callbacks that draw samples have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
from torch import Tensor

from halation.data.batch import Batch
from halation.device_memory import is_out_of_memory, release_cached
from halation.errors import first_line
from halation.media import image_grid, write_png
from halation.models.base import DecodingOutOfMemory, DiffusionModel, StepOutput
from halation.models.flow import check_sampler
from halation.training.hooks import EveryN
from halation.training.trainer import Trainer

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class _Skipped(Exception):
    """Raised on every rank when one has run out of memory."""


class SamplingCallback(EveryN, ABC):
    """Every rank samples, because the weights may be sharded. The first keeps the result."""

    _key: str  # under which it logs

    def __init__(
        self, every_n: int, cfg_scales: list[float], num_steps: int, seed: int, is_ema: bool, run_at_start: bool
    ) -> None:
        super().__init__(every_n, run_at_start=run_at_start)
        for scale in cfg_scales:
            check_sampler(num_steps, scale, seed)
        self.num_steps, self.seed, self.is_ema = num_steps, seed, is_ema

    @abstractmethod
    def _draw(self, trainer: Trainer, model: DiffusionModel, weights: str, iteration: int) -> tuple[np.ndarray, str]:
        """The pictures of a grid, uint8 [rows, columns, H, W, 3], and its caption."""

    def _generated(self, generate: Callable[[], Result]) -> Result:
        """One call of the model's sampler, after which all ranks go on or all give up the preview."""
        world, made, cause = self.trainer.world, [], ""
        try:
            made.append(generate())
        except (RuntimeError, MemoryError) as error:
            # A sharded pass that one rank has left half way cannot be taken up again.
            if not (is_out_of_memory(error) if world.size == 1 else isinstance(error, DecodingOutOfMemory)):
                raise
            cause = first_line(error) or type(error).__name__
        if causes := list(filter(None, world.gather(cause))):
            raise _Skipped(causes[0])
        return made[0]

    def check(self, model: DiffusionModel) -> None:
        if self.is_ema and not model.ema:
            log.warning("EMA is off, so the samples of %s show the live weights.", self._key)

    def every_n_impl(
        self,
        trainer: Trainer,
        model: DiffusionModel,
        data_batch: Batch,
        output_batch: StepOutput,
        loss: Tensor,
        iteration: int,
    ) -> None:
        weights = "ema" if self.is_ema and model.ema else "reg"
        try:
            with model.evaluating(), model.ema_scope() if weights == "ema" else nullcontext():
                pictures, caption = self._draw(trainer, model, weights, iteration)
        except _Skipped as skipped:
            if trainer.rank == 0:
                log.warning("%s is skipped at step %d, as it ran out of memory: %s", self._key, iteration, skipped)
            return
        finally:
            if model.device.type != "cpu":  # Training has allowed for neither the decoder's kept weights nor its gaps.
                model.tokenizer.drop_kept_weights()
                release_cached(model.device)
        if trainer.rank == 0:
            write_png(trainer.run.samples / f"{weights}_{iteration:09d}.png", grid := image_grid(pictures))
            trainer.log_image(f"{self._key}/{weights}", grid, caption)
