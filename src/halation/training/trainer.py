"""The training loop."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from halation.data.batch import Batch, Clips
from halation.data.batches import Batches
from halation.data.latents import BatchEncoder, MicroBatch
from halation.devices import without_tf32
from halation.errors import HalationError
from halation.models.base import StepOutput
from halation.parallel.layout import Layout
from halation.parallel.sharding import set_last_micro_batch
from halation.terminal import progress
from halation.training.averages import Averages
from halation.training.clock import Clock
from halation.training.config import Config
from halation.training.hooks import Callback
from halation.training.loggers import Logger
from halation.training.run_folder import RunFolder
from halation.training.saver import Saver
from halation.training.signals import deferred_stop, share_signals
from halation.training.state import TrainState
from halation.transfers import Readback, to_device

log = logging.getLogger(__name__)


class _Step(NamedTuple):
    batch: Batch  # of the last micro-batch, as are the next two
    latents: Clips
    output: StepOutput
    loss: Tensor  # over the global batch
    parts: Averages  # of the loss


class _Unsettled(NamedTuple):
    """A step that the device may still be working on, and whose update it may yet skip."""

    inputs: tuple[Batch, Clips]
    outcome: Readback  # the loss, the gradients' norm, and 1 if the update was skipped
    parts: Averages


class Trainer:
    """One loop for every model and number of devices. Every rank runs all of it, and the first has the loggers.

    A step only queues work for the device. Its outcome is read when the next step's passes are queued behind it, or at
    once if it logs, validates or saves.
    """

    def __init__(
        self,
        config: Config,
        state: TrainState,
        batches: Batches,
        encoder: BatchEncoder,
        layout: Layout,
        run: RunFolder,
        callbacks: Sequence[Callback],
        loggers: Sequence[Logger],
    ) -> None:
        self.config, self.model, self.run, self.dataset = config, state.model, run, batches.dataset
        self._saver = Saver(run.checkpoints, layout, config.trainer.saves_in_background(layout.world.size))
        layout = replace(layout, world=layout.world.another(config.parallel.timeout_s))
        self.world, self.rank = layout.world, layout.world.rank
        self.clock = Clock(state.model.device)
        self._state, self._batches, self._encoder, self._layout = state, batches, encoder, layout
        self._callbacks, self._loggers = callbacks, loggers
        self._row: dict[str, float] = {}
        self._skipped_in_a_row = 0
        self._unsettled: _Unsettled | None = None
        self._last_good: tuple[Batch, Clips] | None = None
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

    def log_video(self, key: str, path: Path, caption: str = "") -> None:
        """Record an mp4 file in every logger that plays video."""
        for logger in self._loggers:
            logger.video(self.iteration, key, path, caption)

    def train(self, validate_first: bool = False) -> None:
        settings, world = self.config.trainer, self.world
        with (
            deferred_stop() as signals,
            closing(self._saver),
            closing(self._batches.training(self.iteration, settings.max_iter)) as batches,
            progress("Training", settings.max_iter, self.iteration) as advance,
        ):
            self._call("on_train_start")
            if validate_first:
                self._validate()
            while not (stopped := share_signals(signals, world)) and self.iteration < settings.max_iter:
                self._saver.check()
                try:
                    step = self._accumulate(batches)
                except Exception:
                    if not signals or world.size > 1:
                        raise
                    stopped = True  # The signal has also reached a helper process, such as the compiler.
                    break
                self._finish_step(step)
                del step  # Its pixels must not outlast it.
                advance()
            self._settle()
            if self._skipped_in_a_row and self._last_good is None:
                raise self._diverged()
            if settings.max_iter == 0:
                self._saver.save(0, self._state.tensors(), self._state.record(), keep=None)
            self._save()
            self._saver.wait()
            self._call("on_train_end")
            self._write_row()
            if stopped and self.rank == 0:
                log.warning("Stopped, with step %d saved. The same command resumes.", self._saved_step)
            world.barrier()  # torchrun ends the other ranks as soon as one exits on a signal

    def _accumulate(self, batches: Iterator[MicroBatch]) -> _Step:
        """A step's gradients: those of the mean loss of the global batch, however it is shared out."""
        layout, samples = self._layout, self.config.data.global_batch_size
        total, parts = torch.zeros((), dtype=torch.float64, device=self.model.device), Averages(layout)
        while True:
            with self.clock.phase("data_wait"):
                micro = next(batches)
            self._call("on_training_step_start", micro.batch)
            with self.clock.phase("tokenizer"):
                latents, encoding = self._encoder.encode(micro)
            with self.clock.phase("model"), without_tf32(self.model.device):
                set_last_micro_batch(self.model.network, micro.ends_step)
                output = self.model.training_step(micro.batch, latents)
                (output["sample_losses"].sum() * (layout.world.size / samples)).backward()  # Ranks are averaged.
            losses = output["sample_losses"] = output["sample_losses"].detach()
            output["work"] = output["work"].shared_by(layout.sequence.size) + encoding
            total += losses.sum(dtype=torch.float64)
            parts.add_where_present("train/", output.get("metrics", {}))
            self._call("on_training_step_batch_end", micro.batch, output, losses.mean())
            if micro.ends_step:
                break
        loss = layout.world.sum_on_device(total / (samples * layout.sequence.size)).float()
        return _Step(micro.batch, latents, output, loss, parts)

    def _finish_step(self, step: _Step) -> None:
        settings, state = self.config.trainer, self._state
        with self.clock.phase("optimizer"):
            self._settle()
            self._write_row()  # what hooks have logged under the old count
            state.iteration += 1
            update = state.optimizer.step(self.iteration, step.loss)
            if self.model.ema:
                self.model.ema.update(self.iteration - state.skipped_steps, update.skip)
            outcome = Readback(torch.stack([step.loss, update.grad_norm, update.skip]))
            self._unsettled = _Unsettled(({**step.batch, "pixels": []}, step.latents), outcome, step.parts)
        saves, validates = self._is_due(settings.save_iter), self._is_due(settings.validation_iter)
        if saves or validates or self._is_due(settings.logging_iter):
            self._settle()
        if saves:
            self._save()  # first, so that nothing that follows can cost the steps since the last checkpoint
        with self._sparing_the_save():
            if validates:
                self._validate()
            self._call("on_training_step_end", step.batch, step.output, step.loss)
        self._write_row()

    def _settle(self) -> None:
        """Wait for the outcome of the step that `iteration` counts, and log it."""
        if self._unsettled is None:
            return
        step, self._unsettled = self._unsettled, None
        loss, grad_norm, skipped = step.outcome.tolist()
        if skipped:
            self._note_skipped_step()
            return
        self._skipped_in_a_row, self._last_good = 0, step.inputs
        if self._is_due(self.config.trainer.logging_iter):
            rate = self.config.optimizer.rate(self.iteration)
            self.log({"train/loss": loss, "train/grad_norm": grad_norm, "train/lr": rate, **step.parts.means()})

    @contextmanager
    def _sparing_the_save(self) -> Iterator[None]:
        """Every rank has begun any save that is under way, so it can end even though this one has failed."""
        try:
            yield
        except Exception:
            self._saver.join()
            self._write_row()
            raise

    def _note_skipped_step(self) -> None:
        self._state.skipped_steps += 1
        self._skipped_in_a_row += 1
        if self.rank == 0:
            log.warning("Step %d has a non-finite loss or gradient; the weights are left as they were.", self.iteration)
        self.log({"train/skipped_steps": self._state.skipped_steps})
        if self._skipped_in_a_row > self.config.trainer.max_skipped_steps:
            self._write_row()
            raise self._diverged()

    def _diverged(self) -> HalationError:
        self._saver.wait()  # All ranks come here together, so it will end.
        kept = f"The checkpoint of step {self._saved_step} is kept." if self._saved_step else "Nothing was saved."
        return HalationError(
            f"the loss or gradient is non-finite from step {self.iteration - self._skipped_in_a_row + 1} on. "
            f"{kept} Lower optimizer.lr, or check the data and the tokenizer."
        )

    def _validate(self) -> None:
        losses = Averages(self._layout)
        with self.clock.phase("validation", occasional=True), self.model.evaluating():
            for micro in self._batches.held_out():
                latents, _ = self._encoder.encode(micro)
                drawn = to_device(np.flatnonzero(micro.drawn), self.model.device)
                for key in ("val/loss", "val/loss_ema") if self.model.ema else ("val/loss",):
                    with self.model.ema_scope() if key == "val/loss_ema" else nullcontext():
                        losses.add(key, self.model.training_step(micro.batch, latents)["sample_losses"][drawn])
            self.log(losses.means())

    def _save(self) -> None:
        """Weights are saved only if they still give a finite loss on a batch that is known to be sound."""
        if self.iteration == self._saved_step or self._last_good is None:
            return
        with self.clock.phase("saving", occasional=True):
            self._write_row()
            with self.model.evaluating():
                losses = self.model.training_step(*self._last_good)["sample_losses"]
            if any(self.world.sum([not losses.isfinite().all()])):
                raise self._diverged()
            for logger in self._loggers:
                logger.flush()
            keep = None if self._skipped_in_a_row else self.config.trainer.keep_last
            self._saver.save(self.iteration, self._state.tensors(), self._state.record(), keep)
            self._saved_step = self.iteration

    def _is_due(self, interval: int) -> bool:
        return self.config.trainer.is_due(interval, self.iteration)

    def _call(self, hook: str, *arguments: Any) -> None:
        with self.clock.phase("callbacks", occasional=hook in ("on_train_start", "on_train_end")):
            for callback in self._callbacks:
                getattr(callback, hook)(self.model, *arguments, iteration=self.iteration)

    def _write_row(self) -> None:
        row, self._row = self._row, {}
        for logger in self._loggers if row else ():
            logger.scalars(self.iteration, row)
