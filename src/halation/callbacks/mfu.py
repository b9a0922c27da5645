"""Model FLOPs utilisation: the work that the steps reported, over the time that they took and the device's peak."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from halation.callbacks.hardware import HardwareTarget, find_target
from halation.data.batch import Batch
from halation.devices import computes_in
from halation.errors import HalationError
from halation.flops import Work
from halation.models.base import DiffusionModel, StepOutput
from halation.training.clock import Mark
from halation.training.hooks import EveryN
from halation.training.trainer import Trainer

log = logging.getLogger(__name__)


class _TimedStep(NamedTuple):
    work: Work
    began: Mark
    ended: Mark


class MFUCallback(EveryN):
    """A window holds the steps since the last report, less the first `hit_thres` of the process and any that compiled.

    `grad_accum_iter` is accepted for cosmos-framework's configs, and not needed: every micro-batch is counted.
    """

    def __init__(
        self,
        every_n: int,
        backwardpass_ratio: float = 2.0,
        hit_thres: int = 5,
        include_vae_encoder: bool = True,
        include_padding: bool = True,
        grad_accum_iter: int = 1,
        hardware_target: HardwareTarget | None = None,
    ) -> None:
        super().__init__(every_n, barrier_after_run=False)
        if backwardpass_ratio < 0 or hit_thres < 0:
            raise HalationError(
                f"backwardpass_ratio and hit_thres must be 0 or more: {backwardpass_ratio}, {hit_thres}"
            )
        self.backwardpass_ratio, self.hit_thres = backwardpass_ratio, hit_thres
        self.include_vae_encoder, self.include_padding = include_vae_encoder, include_padding
        self.hardware_target = hardware_target

    def on_train_start(self, model: DiffusionModel, iteration: int = 0) -> None:
        # Rate the run against the fastest arithmetic that any counted part of it uses.
        encodes = self.include_vae_encoder and not self.config.data.cache
        used = [model.precision, model.tokenizer.compute_dtype] if encodes else [model.precision]
        dtypes = [dtype if computes_in(dtype, model.device) else torch.float32 for dtype in used]
        self._target = self.hardware_target or find_target(model.device, min(dtypes, key=lambda dtype: dtype.itemsize))
        log.info("MFU is measured against %s: %.4g TFLOPS.", self._target.name, self._target.peak_tflops)
        self._warm_until = iteration + self.hit_thres
        self._start_step()
        self._start_window()

    def on_training_step_batch_end(
        self, model: DiffusionModel, data_batch: Batch, output_batch: StepOutput, loss: Tensor, iteration: int = 0
    ) -> None:
        self._step_work += output_batch["work"]

    def on_training_step_end(
        self, model: DiffusionModel, data_batch: Batch, output_batch: StepOutput, loss: Tensor, iteration: int = 0
    ) -> None:
        work, began, compiles = self._step_work, self._step_began, self._compiles
        self._start_step()
        if iteration <= self._warm_until:
            self._start_window()
        else:
            self._done.append(self._flops(work)[2])
            if self._compiles == compiles:
                self._steps.append(_TimedStep(work, began, self._step_began))
        super().on_training_step_end(model, data_batch, output_batch, loss, iteration)

    def every_n_impl(
        self,
        trainer: Trainer,
        model: DiffusionModel,
        data_batch: Batch,
        output_batch: StepOutput,
        loss: Tensor,
        iteration: int,
    ) -> None:
        totals, steps = trainer.clock.totals, max(len(self._steps), 1)
        now, then = totals(trainer.clock.mark()), totals(self._window_began)
        seconds = sum(totals(step.ended).steady_seconds - totals(step.began).steady_seconds for step in self._steps)
        work = sum((step.work for step in self._steps), Work())
        mine = [len(self._steps), seconds / steps, *(flops / steps for flops in self._flops(work))]
        by_rank, by_step = (
            torch.tensor(part, dtype=torch.float64)
            for part in zip(*trainer.world.gather((mine, self._done)), strict=True)
        )
        if steps := int(by_rank[:, 0].min()):
            seconds = float(by_rank[:, 1].max())  # The slowest rank sets the pace.
            model_flops, vae_flops, hardware_flops = by_rank[:, 2:].mean(0).tolist()
            peak = self._target.peak_tflops * 1e12
            spent = {name: total - then.seconds[name] for name, total in now.seconds.items()}
            trainer.log(
                {
                    "mfu/avg_flops_per_step": model_flops,
                    "mfu/avg_time_per_step_s": seconds,
                    "mfu/steps_in_window": steps,
                    "mfu/achieved_tflops_per_gpu": model_flops / seconds / 1e12,
                    f"mfu/{self._target.name}": model_flops / seconds / peak,
                    "mfu/vae_flops_percentage": 100 * vae_flops / model_flops if model_flops else 0,
                    **(
                        {"mfu/imbalance": float(by_step.amax(0).sum() / by_step.mean(0).sum())}
                        if len(by_rank) > 1
                        else {}
                    ),
                    f"hfu/{self._target.name}": hardware_flops / seconds / peak,
                    **{f"time/{name}": share / sum(spent.values()) for name, share in spent.items()},
                }
            )
        self._start_window()

    def _flops(self, work: Work) -> tuple[float, float, float]:
        """Model FLOPs, the tokenizer's part of them, and all that the hardware did."""
        # A backward pass is at most twice its forward pass; the ratio scales it from there.
        network = work.forward_flops + work.backward_flops * self.backwardpass_ratio / 2
        padding = 0 if self.include_padding else work.padding_flops * (1 + self.backwardpass_ratio)
        vae = work.vae_flops if self.include_vae_encoder else 0
        return network - padding + vae, vae, network + vae + work.recomputed_flops

    def _start_step(self) -> None:
        clock = self.trainer.clock
        self._step_work, self._step_began, self._compiles = Work(), clock.mark(), clock.steady_compiles

    def _start_window(self) -> None:
        self._steps: list[_TimedStep] = []  # Their times are read at the report, so that no step waits for the device.
        self._done: list[float] = []  # the hardware's FLOPs in each step
        self._window_began = self.trainer.clock.mark()
