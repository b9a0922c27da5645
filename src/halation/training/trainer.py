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
                self._step(batches)
                if self.iteration % settings.save_iter == 0:
                    self._save()
                advance()
            if self._skipped_in_a_row and not signals:
                raise self._diverged()
            self._save()
            if not self._skipped_in_a_row:
                self._checkpoints.prune(settings.keep_last)
            self._call("on_train_end")
            self._write_row()
            if signals:
                log.warning("Stopped, with step %d saved. The same command resumes.", self._saved_step)

    def _step(self, batches: Iterator[Batch]) -> None:
        settings, state = self.config.trainer, self._state
        loss = torch.zeros((), device=self.model.device)
        for _ in range(settings.grad_accum_iter):
            with self.clock.phase("data_wait"):
                batch = next(batches)
            self._call("on_training_step_start", batch)
            output, micro_loss = self._forward_and_backward(batch)
            loss += micro_loss / settings.grad_accum_iter
            self._call("on_training_step_batch_end", batch, output, micro_loss)
        self._write_row()  # what hooks have logged under the old count

        state.iteration += 1
        with self.clock.phase("optimizer"):
            grad_norm = state.optimizer.step(self.iteration, loss)
            if grad_norm is not None and self.model.ema:
                self.model.ema.update(self.iteration - state.skipped_steps)
        if grad_norm is None:
            self._note_skipped_step()
        else:
            self._note_good_step(loss, grad_norm)
        if settings.validation_iter and self._is_due(settings.validation_iter):
            self._validate()
        self._call("on_training_step_end", batch, output, loss)
        self._write_row()

    def _forward_and_backward(self, batch: Batch) -> tuple[StepOutput, Tensor]:
        with self.clock.phase("tokenizer"):
            latents, vae_flops = self.model.tokenizer.encode_and_count(batch["pixels"])
        with self.clock.phase("model"):
            output = self.model.training_step(batch, latents)
            (output["sample_losses"].mean() / self.config.trainer.grad_accum_iter).backward()
        output["sample_losses"] = output["sample_losses"].detach()
        output["work"] = replace(output["work"], vae_flops=vae_flops)
        return output, output["sample_losses"].mean()

    def _note_good_step(self, loss: Tensor, grad_norm: float) -> None:
        self._skipped_in_a_row = 0
        if self._saved_step == self.iteration - 1:
            # Only now are the saved weights known to give a finite loss, and so fit to replace older ones.
            with self.clock.phase("saving", occasional=True):
                self._checkpoints.prune(self.config.trainer.keep_last)
        if self._is_due(self.config.trainer.logging_iter):
            rate = self.config.optimizer.rate(self.iteration)
            self.log({"train/loss": loss, "train/grad_norm": grad_norm, "train/lr": rate})

    def _note_skipped_step(self) -> None:
        self._state.skipped_steps += 1
        self._skipped_in_a_row += 1
        log.warning("Step %d has a non-finite loss or gradient; the weights are left as they were.", self.iteration)
        self.log({"train/skipped_steps": self._state.skipped_steps})
        if self._skipped_in_a_row > self.config.trainer.max_skipped_steps:
            self._write_row()
            raise self._diverged()

    def _diverged(self) -> HalationError:
        first_bad = self.iteration - self._skipped_in_a_row + 1
        advice = "Lower optimizer.lr, or check the data and the tokenizer."
        if self._saved_step and self._saved_step == first_bad - 1:
            advice += f" {self._checkpoints.path(self._saved_step)} may be the cause; remove it to resume from earlier."
        return HalationError(f"the loss or gradient has been non-finite since step {first_bad}. {advice}")

    def _validate(self) -> None:
        if not self._batches.order.held_out:
            return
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
        """Weights that have just given a non-finite loss are under suspicion, and are not saved."""
        if self.iteration == self._saved_step or self._skipped_in_a_row:
            return
        with self.clock.phase("saving", occasional=True):
            for logger in self._loggers:
                logger.flush()
            self._state.save(self._checkpoints)
        self._saved_step = self.iteration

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
