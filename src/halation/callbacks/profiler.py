"""The profiler callback writes PyTorch's trace of chosen steps."""

import logging
from typing import Any

import torch

from halation.callbacks.base import Callback
from halation.callbacks.loop import LoopAdapter
from halation.errors import HalationError
from halation.files import atomic
from halation.sections import Steps

log = logging.getLogger(__name__)


class ProfilerCallback(Callback):
    """Each rank writes one trace for each run of consecutive `steps`, which count from 1 as the logs do."""

    def __init__(self, steps: list[Steps], record_shapes: bool = False, with_stack: bool = False) -> None:
        if min(steps, default=0) < 1:
            raise HalationError(f"steps must list step numbers of 1 or more, such as [20, 21], not {steps}")
        self.steps, self.record_shapes, self.with_stack = steps, record_shapes, with_stack
        self._profile: torch.profiler.profile | None = None

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self._loop = LoopAdapter(self, model)
        self._folder = self._loop.run_folder() / "profile"

    def on_before_dataloading(self, iteration: int = 0) -> None:
        if iteration + 1 in self.steps:
            self._loop.clock.disturbances += 1
            if self._profile is None:
                self._path = self._folder / f"step_{iteration + 1:09d}_rank{self._loop.world.rank}.json"
                self._profile = torch.profiler.profile(record_shapes=self.record_shapes, with_stack=self.with_stack)
                self._profile.start()

    def on_training_step_start(self, model: Any, data_batch: Any, iteration: int = 0) -> None:
        self.on_before_dataloading(iteration)  # A user's loop need not call that hook.

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: torch.Tensor, iteration: int = 0
    ) -> None:
        if iteration + 1 not in self.steps:
            self._write()

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._write()
        if (missed := [step for step in self.steps if step > iteration]) and self._loop.world.rank == 0:
            log.warning("The run ended at step %d, before the profiler reached steps %s.", iteration, missed)

    def _write(self) -> None:
        profile, self._profile = self._profile, None
        if profile:
            with self._loop.clock.phase("callbacks", occasional=True):
                profile.stop()
                with atomic(self._path) as scratch:
                    profile.export_chrome_trace(str(scratch))
            log.info("Wrote the profiler's trace to %s.", self._path)
