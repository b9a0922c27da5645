"""These callbacks compile the tokenizer once a run has warmed up."""

import logging
import time
from typing import Any

import torch

from halation.callbacks.base import Callback
from halation.callbacks.loop import LoopAdapter
from halation.data.pixels import encode_clips
from halation.devices import require_compiler
from halation.errors import HalationError
from halation.geometry import parse_resolutions
from halation.sections import Amount, Steps
from halation.tokenizer import WanTokenizer

_TIMEOUT_S = 3600
_RECOMPILES = 32  # Each shape of clip needs one.

log = logging.getLogger(__name__)


class CompileTokenizer(Callback):
    """It waits some steps of this process, so that the model's own compile and this one do not add up to a timeout."""

    timeout_s: float = _TIMEOUT_S

    def __init__(
        self,
        enabled: bool = False,
        compile_after_iterations: Steps | None = None,
        dynamic: bool | None = False,
        warmup_resolutions: list[str | int] | None = None,
    ) -> None:
        if compile_after_iterations is None:  # These are the defaults of cosmos-framework and of cosmos-policy.
            compile_after_iterations = 3 if warmup_resolutions else 4
        if compile_after_iterations < 0:
            raise HalationError(f"compile_after_iterations must be 0 or more, not {compile_after_iterations}")
        if enabled and warmup_resolutions is not None and not warmup_resolutions:
            raise HalationError("warmup_resolutions is empty; name tiers or sizes, such as [480, 128x128]")
        if warmup_resolutions and dynamic is not False:
            raise HalationError("dynamic does not apply to a compile ahead of time; drop it or warmup_resolutions")
        self.enabled, self.compile_after_iterations = enabled, compile_after_iterations
        self.dynamic, self.warmup_resolutions = dynamic, warmup_resolutions or []

    def check(self, model: Any) -> None:
        loop, ahead = LoopAdapter(self, model), bool(self.warmup_resolutions)
        if not self.enabled or isinstance(tokenizer := loop.tokenizer, torch.jit.ScriptModule):
            return
        if not hasattr(tokenizer, method := "compile_encode" if ahead else "encode"):
            raise HalationError(f"the model has no tokenizer or tokenizer_vision_gen with a method named {method}")
        if isinstance(tokenizer, WanTokenizer):
            require_compiler(tokenizer.device, type(self).__name__, ahead=ahead)
            for size in parse_resolutions(self.warmup_resolutions) if ahead else ():
                tokenizer.check_size(size, "one of warmup_resolutions")
        elif not ahead:
            require_compiler(loop.device, type(self).__name__)
        elif self.timeout_s != _TIMEOUT_S:
            raise HalationError(f"timeout_s applies only to Halation's tokenizer, not to {type(tokenizer).__name__}")

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if LoopAdapter(self, model).is_foreign:
            self.check(model)
        self._due = iteration + self.compile_after_iterations if self.enabled else None
        self._is_tuned, self._logged = False, -1

    def on_training_step_start(self, model: Any, data_batch: Any, iteration: int = 0) -> None:
        if iteration != self._due:
            return
        self._due, loop, start = None, LoopAdapter(self, model), time.perf_counter()
        if isinstance(loop.tokenizer, torch.jit.ScriptModule):
            log.warning("The tokenizer is TorchScript, which cannot be compiled; it is left as it is.")
            return
        log.info("Compiling the tokenizer.")
        with loop.clock.phase("compile", occasional=True):
            self._compile(loop, loop.tokenizer)
            # A shape's first use is slow, so MFU must not count it. A rank of a sequence group holds only some frames.
            if loop.is_foreign:
                loop.clock.disturbances += 1
            elif model.sequence.size == 1:
                encode_clips(loop.tokenizer, data_batch["pixels"])
        self._is_tuned = isinstance(loop.tokenizer, WanTokenizer)
        log.info("Compiled the tokenizer in %.0f s.", time.perf_counter() - start)

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: torch.Tensor, iteration: int = 0
    ) -> None:
        if self._is_tuned and (loop := LoopAdapter(self, model, iteration)).tokenizer.fallbacks != self._logged:
            self._logged = loop.tokenizer.fallbacks
            loop.log({"tokenizer/fallbacks": self._logged})

    def _compile(self, loop: LoopAdapter, tokenizer: Any) -> None:
        if isinstance(tokenizer, WanTokenizer) and self.warmup_resolutions:
            options: dict[str, Any] = {"timeout_s": self.timeout_s}
            resolutions = self.warmup_resolutions
            if not loop.is_foreign:  # The sizes come from the config, because every rank must name the same buckets.
                data, parts = self.config.data, self.config.trainer.grad_accum_iter * loop.world.size
                options |= {"batch_size": max(data.global_batch_size // parts, 1), "max_frames": data.most_frames}
                # A tier's buckets are rounded as the data's are.
                multiple = tokenizer.spatial_compression_factor * self.config.model.data_needs().size_multiple
                resolutions = list(map(str, parse_resolutions(resolutions, multiple)))
            tokenizer.compile_encode(resolutions, output_dir=loop.run_folder(), **options)
        elif isinstance(tokenizer, WanTokenizer):
            tokenizer.compile(dynamic=self.dynamic, output_dir=loop.run_folder())
        elif self.warmup_resolutions:
            tokenizer.compile_encode(list(map(str, self.warmup_resolutions)), output_dir=str(loop.run_folder()))
        else:
            torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _RECOMPILES)
            tokenizer.encode = torch.compile(tokenizer.encode, dynamic=self.dynamic)


class AOTCompileTokenizer(CompileTokenizer):
    """It calls `tokenizer.compile_encode`, which keeps its packages in the run folder, where a restart finds them."""

    def __init__(
        self,
        enabled: bool = False,
        compile_after_iterations: Steps = 3,
        warmup_resolutions: list[str | int] | None = None,
        timeout_s: Amount = _TIMEOUT_S,
    ) -> None:
        super().__init__(enabled, compile_after_iterations, warmup_resolutions=warmup_resolutions or [])
        if timeout_s <= 0:
            raise HalationError(f"timeout_s must be above 0, not {timeout_s}")
        self.timeout_s = timeout_s
