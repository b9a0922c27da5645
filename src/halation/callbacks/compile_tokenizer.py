"""Switching the tokenizer to its tuned path once a run has warmed up."""

import logging
import time

import torch

from halation.data.batches import Batch
from halation.devices import require_compiler
from halation.errors import HalationError
from halation.models.base import DiffusionModel
from halation.training.hooks import Callback

log = logging.getLogger(__name__)


class CompileTokenizer(Callback):
    """Waits some steps of this process, so that the model's own compile and this one do not add up to a timeout."""

    def __init__(self, enabled: bool = False, compile_after_iterations: int = 4, dynamic: bool | None = False) -> None:
        if compile_after_iterations < 0:
            raise HalationError(f"compile_after_iterations must be 0 or more, not {compile_after_iterations}")
        self.enabled, self.compile_after_iterations, self.dynamic = enabled, compile_after_iterations, dynamic
        self._due: int | None = None

    def check(self, model: DiffusionModel) -> None:
        if self.enabled:
            require_compiler(model.device, "callbacks.compile_tokenizer")

    def on_train_start(self, model: DiffusionModel, iteration: int = 0) -> None:
        self._due = iteration + self.compile_after_iterations if self.enabled else None

    def on_training_step_start(self, model: DiffusionModel, data_batch: Batch, iteration: int = 0) -> None:
        if iteration != self._due:
            return
        self._due = None
        if isinstance(model.tokenizer, torch.jit.ScriptModule):
            log.warning("The tokenizer is TorchScript, which torch.compile cannot trace; it is left as it is.")
            return
        log.info("Compiling the tokenizer.")
        start = time.perf_counter()
        with self.trainer.clock.phase("compile", occasional=True):
            model.tokenizer.compile(dynamic=self.dynamic)
            model.tokenizer.encode(data_batch["pixels"])  # builds this shape now, outside the step's time
        log.info("Compiled the tokenizer in %.0f s.", time.perf_counter() - start)
