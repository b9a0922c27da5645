"""The base classes of callbacks."""

from typing import TYPE_CHECKING

from torch import Tensor

from halation.data.batch import Batch
from halation.errors import HalationError
from halation.models.base import DiffusionModel, StepOutput
from halation.training.config import Config

if TYPE_CHECKING:
    from halation.training.trainer import Trainer


class Callback:
    """Override any hooks. `iteration` is the number of finished optimizer steps, and is passed by keyword."""

    trainer: "Trainer"
    config: Config

    def check(self, model: DiffusionModel) -> None:
        """Raise `HalationError` if this run does not suit the callback. Nothing has been written to disk yet."""

    def on_train_start(self, model: DiffusionModel, iteration: int = 0) -> None:
        """Once, after any resume."""

    def on_training_step_start(self, model: DiffusionModel, data_batch: Batch, iteration: int = 0) -> None:
        """Before each micro-batch."""

    def on_training_step_batch_end(
        self, model: DiffusionModel, data_batch: Batch, output_batch: StepOutput, loss: Tensor, iteration: int = 0
    ) -> None:
        """After each micro-batch's backward pass."""

    def on_training_step_end(
        self, model: DiffusionModel, data_batch: Batch, output_batch: StepOutput, loss: Tensor, iteration: int = 0
    ) -> None:
        """After each optimizer step, with the new count, the last micro-batch, and the loss of the whole step."""

    def on_train_end(self, model: DiffusionModel, iteration: int = 0) -> None:
        """Once, after the last save."""


class EveryN(Callback):
    """Calls `every_n_impl` every `every_n * step_size` steps. Its time is not counted as a step's."""

    def __init__(
        self, every_n: int, step_size: int = 1, barrier_after_run: bool = True, run_at_start: bool = False
    ) -> None:
        if every_n < 1 or step_size < 1:
            raise HalationError(f"every_n and step_size must be at least 1, not {every_n} and {step_size}")
        self.every_n, self.step_size = every_n, step_size
        self.barrier_after_run, self.run_at_start = barrier_after_run, run_at_start

    def on_training_step_end(
        self, model: DiffusionModel, data_batch: Batch, output_batch: StepOutput, loss: Tensor, iteration: int = 0
    ) -> None:
        if iteration % (self.every_n * self.step_size) == 0 or (self.run_at_start and iteration == 1):
            with self.trainer.clock.phase("callbacks", occasional=True):
                self.every_n_impl(self.trainer, model, data_batch, output_batch, loss, iteration)
                if self.barrier_after_run:
                    self.trainer.world.barrier()

    def every_n_impl(
        self,
        trainer: "Trainer",
        model: DiffusionModel,
        data_batch: Batch,
        output_batch: StepOutput,
        loss: Tensor,
        iteration: int,
    ) -> None:
        raise NotImplementedError
