"""The training loop."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from halation.data.batches import Batch, Batches
from halation.errors import HalationError
from halation.models.base import StepOutput
from halation.terminal import progress
from halation.training.checkpoints import Checkpoints
from halation.training.clock import Clock
from halation.training.config import Config
from halation.training.hooks import Callback
from halation.training.loggers import Logger
from halation.training.run_folder import RunFolder
from halation.training.signals import deferred_stop
from halation.training.state import TrainState

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        config: Config,
        state: TrainState,
        batches: Batches,
        run: RunFolder,
        callbacks: Sequence[Callback],
        loggers: Sequence[Logger],
    ) -> None:
        self.config, self.model, self.run = config, state.model, run
        self.clock = Clock(state.model.device)
        self._state, self._batches, self._callbacks, self._loggers = state, batches, callbacks, loggers
        self._checkpoints = Checkpoints(run.checkpoints)
        self._row: dict[str, float] = {}
        self._skipped_in_a_row = 0
        self._last_good: tuple[Batch, Tensor] | None = None  # a micro-batch and its latents
        self._saved_step = state.iteration
        for callback in callbacks:
            callback.trainer = self

    @property
    def iteration(self) -> int:
        """The number of finished optimizer steps."""
        return self._state.iteration

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Record values for the current step in every logger."""
        self._row.update((key, float(value)) for key, value in values.items())

    def log_image(self, key: str, image: np.ndarray, caption: str = "") -> None:
        """Record a uint8 [H,W,3] picture in every logger that shows pictures."""
        for logger in self._loggers:
            logger.image(self.iteration, key, image, caption)

    def train(self) -> None:
        settings = self.config.trainer
        with (
            deferred_stop() as signals,
            closing(self._batches.training(self.iteration, settings.max_iter)) as batches,
            progress("Training", settings.max_iter, self.iteration) as advance,
        ):
            self._call("on_train_start")
            while self.iteration < settings.max_iter and not signals:
                try:
                    batch, latents, output, loss = self._accumulate(batches)
                except Exception:
                    if not signals:
                        raise
                    break  # The signal has also reached a helper process, such as the compiler. The weights are whole.
                self._finish_step(batch, latents, output, loss)
                if self.iteration % settings.save_iter == 0:
                    self._save()
                advance()
            if self._skipped_in_a_row and self._last_good is None:
                raise self._diverged()
            self._save()
            self._call("on_train_end")
            self._write_row()
            if signals:
                log.warning("Stopped, with step %d saved. The same command resumes.", self._saved_step)

    def _accumulate(self, batches: Iterator[Batch]) -> tuple[Batch, Tensor, StepOutput, Tensor]:
        """A step's gradients. Gives the last micro-batch with its latents and output, and the whole step's loss."""
        count = self.config.trainer.grad_accum_iter
        loss = torch.zeros((), device=self.model.device)
        for _ in range(count):
            with self.clock.phase("data_wait"):
                batch = next(batches)
            self._call("on_training_step_start", batch)
            with self.clock.phase("tokenizer"):
                latents, vae_flops = self.model.tokenizer.encode_and_count(batch["pixels"])
            with self.clock.phase("model"):
                output = self.model.training_step(batch, latents)
                (output["sample_losses"].mean() / count).backward()
            output["sample_losses"] = output["sample_losses"].detach()
            output["work"] = replace(output["work"], vae_flops=vae_flops)
            micro_loss = output["sample_losses"].mean()
            loss += micro_loss / count
            self._call("on_training_step_batch_end", batch, output, micro_loss)
        self._write_row()  # what hooks have logged under the old count
        return batch, latents, output, loss

    def _finish_step(self, batch: Batch, latents: Tensor, output: StepOutput, loss: Tensor) -> None:
        settings, state = self.config.trainer, self._state
        state.iteration += 1
        with self.clock.phase("optimizer"):
            grad_norm = state.optimizer.step(self.iteration, loss)
            if grad_norm is not None and self.model.ema:
                self.model.ema.update(self.iteration - state.skipped_steps)
        if grad_norm is None:
            self._note_skipped_step()
        else:
            self._skipped_in_a_row, self._last_good = 0, (batch, latents)
            if self._is_due(settings.logging_iter):
                rate = self.config.optimizer.rate(self.iteration)
                self.log({"train/loss": loss, "train/grad_norm": grad_norm, "train/lr": rate})
        if settings.validation_iter and self._is_due(settings.validation_iter):
            self._validate()
        self._call("on_training_step_end", batch, output, loss)
        self._write_row()

    def _note_skipped_step(self) -> None:
        self._state.skipped_steps += 1
        self._skipped_in_a_row += 1
        log.warning("Step %d has a non-finite loss or gradient; the weights are left as they were.", self.iteration)
        self.log({"train/skipped_steps": self._state.skipped_steps})
        if self._skipped_in_a_row > self.config.trainer.max_skipped_steps:
            self._write_row()
            raise self._diverged()

    def _diverged(self) -> HalationError:
        kept = f"The checkpoint of step {self._saved_step} is kept." if self._saved_step else "Nothing was saved."
        return HalationError(
            f"the loss or gradient is non-finite from step {self.iteration - self._skipped_in_a_row + 1} on. "
            f"{kept} Lower optimizer.lr, or check the data and the tokenizer."
        )

    def _validate(self) -> None:
        with self.clock.phase("validation", occasional=True), self.model.evaluating():
            losses: dict[str, list[Tensor]] = {}
            for batch in self._batches.held_out():
                latents = self.model.tokenizer.encode(batch["pixels"])
                losses.setdefault("val/loss", []).append(self.model.training_step(batch, latents)["sample_losses"])
                if self.model.ema:
                    with self.model.ema_scope():
                        averaged = self.model.training_step(batch, latents)
                    losses.setdefault("val/loss_ema", []).append(averaged["sample_losses"])
            self.log({key: torch.cat(parts).mean() for key, parts in losses.items()})

    def _save(self) -> None:
        """Weights are saved only if they still give a finite loss on a batch that is known to be sound."""
        if self.iteration == self._saved_step or self._last_good is None:
            return
        with self.clock.phase("saving", occasional=True):
            with self.model.evaluating():
                if not self.model.training_step(*self._last_good)["sample_losses"].isfinite().all():
                    raise self._diverged()
            for logger in self._loggers:
                logger.flush()
            self._state.save(self._checkpoints)
            self._saved_step = self.iteration
            if not self._skipped_in_a_row:
                self._checkpoints.prune(self.config.trainer.keep_last)

    def _is_due(self, interval: int) -> bool:
        return self.iteration % interval == 0 or self.iteration == self.config.trainer.max_iter

    def _call(self, hook: str, *arguments: Any) -> None:
        with self.clock.phase("callbacks", occasional=hook in ("on_train_start", "on_train_end")):
            for callback in self._callbacks:
                getattr(callback, hook)(self.model, *arguments, iteration=self.iteration)

    def _write_row(self) -> None:
        row, self._row = self._row, {}
        for logger in self._loggers if row else ():
            logger.scalars(self.iteration, row)
