"""Switching the tokenizer to its tuned path once a run has warmed up."""

import logging
import time
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from halation.data.batch import Batch
from halation.data.pixels import encode_clips
from halation.devices import require_compiler
from halation.errors import HalationError
from halation.geometry import parse_resolutions
from halation.models.base import DiffusionModel, StepOutput
from halation.tokenizer import WanTokenizer
from halation.training.hooks import Callback

log = logging.getLogger(__name__)


class _DelayedCompile(Callback, ABC):
    """Waits some steps of this process, so that the model's own compile and this one do not add up to a timeout."""

    def __init__(self, enabled: bool, compile_after_iterations: int) -> None:
        if compile_after_iterations < 0:
            raise HalationError(f"compile_after_iterations must be 0 or more, not {compile_after_iterations}")
        self.enabled, self.compile_after_iterations = enabled, compile_after_iterations

    @abstractmethod
    def _compile(self, tokenizer: WanTokenizer) -> None: ...

    def check(self, model: DiffusionModel) -> None:
        if self.enabled:
            require_compiler(model.device, type(self).__name__)

    def on_train_start(self, model: DiffusionModel, iteration: int = 0) -> None:
        self._due = iteration + self.compile_after_iterations if self.enabled else None
        self._compiled, self._fallbacks_logged = False, -1

    def on_training_step_start(self, model: DiffusionModel, data_batch: Batch, iteration: int = 0) -> None:
        if iteration != self._due:
            return
        self._due = None
        if isinstance(model.tokenizer, torch.jit.ScriptModule):
            log.warning("The tokenizer is TorchScript, which cannot be compiled; it is left as it is.")
            return
        log.info("Compiling the tokenizer.")
        start = time.perf_counter()
        with self.trainer.clock.phase("compile", occasional=True):
            self._compile(model.tokenizer)
            if model.sequence.size == 1:  # A rank of a sequence group may hold only some frames of a clip.
                encode_clips(model.tokenizer, data_batch["pixels"])  # A shape's first use is slow, and is no step's.
        self._compiled = True
        log.info("Compiled the tokenizer in %.0f s.", time.perf_counter() - start)

    def on_training_step_end(
        self, model: DiffusionModel, data_batch: Batch, output_batch: StepOutput, loss: Tensor, iteration: int = 0
    ) -> None:
        if self._compiled and model.tokenizer.fallbacks != self._fallbacks_logged:
            self._fallbacks_logged = model.tokenizer.fallbacks
            self.trainer.log({"tokenizer/fallbacks": self._fallbacks_logged})


class CompileTokenizer(_DelayedCompile):
    """`tokenizer.compile()`, with the measured strategies kept in the run folder."""

    def __init__(self, enabled: bool = False, compile_after_iterations: int = 4, dynamic: bool | None = False) -> None:
        super().__init__(enabled, compile_after_iterations)
        self.dynamic = dynamic

    def _compile(self, tokenizer: WanTokenizer) -> None:
        tokenizer.compile(dynamic=self.dynamic, output_dir=self.config.job.path_local)


class AOTCompileTokenizer(_DelayedCompile):
    """`tokenizer.compile_encode()`, with the packages kept in the run folder, where a restart finds them."""

    def __init__(
        self,
        enabled: bool = False,
        compile_after_iterations: int = 3,
        warmup_resolutions: list[str | int] | None = None,
        timeout_s: float = 3600,
    ) -> None:
        super().__init__(enabled, compile_after_iterations)
        if enabled and not warmup_resolutions:
            raise HalationError("warmup_resolutions is empty; name tiers or sizes, such as [480, 128x128]")
        self.warmup_resolutions, self.timeout_s = warmup_resolutions or [], timeout_s

    def check(self, model: DiffusionModel) -> None:
        if self.enabled:
            require_compiler(model.device, type(self).__name__, ahead=True)
        for size in parse_resolutions(self.warmup_resolutions) if self.enabled else ():
            model.tokenizer.check_size(size, "one of warmup_resolutions")

    def _compile(self, tokenizer: WanTokenizer) -> None:
        # From the config, because every rank must name the same buckets.
        parts = self.config.trainer.grad_accum_iter * self.trainer.world.size
        tokenizer.compile_encode(
            self.warmup_resolutions,
            output_dir=self.config.job.path_local,
            batch_size=max(self.config.data.global_batch_size // parts, 1),
            max_frames=self.config.data.frames,
            timeout_s=self.timeout_s,
        )
