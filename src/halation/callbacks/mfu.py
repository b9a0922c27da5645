"""Model FLOPs utilisation is the work that the steps reported, over their time and the device's peak."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from halation import flops
from halation.callbacks.base import EveryN
from halation.callbacks.hardware import HardwareTarget, find_target
from halation.callbacks.loop import LoopAdapter, required
from halation.clock import Mark
from halation.devices import computes_in
from halation.errors import HalationError
from halation.flops import Work
from halation.sections import Amount, Steps

_REMEDY = 'MFU needs output["work"], a halation.flops.Work, or the configs and token counts of a Cosmos model'
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")

log = logging.getLogger(__name__)


class MFUCallback(EveryN):
    """A window holds the steps since the last report, less the warm-up and any that compiled or were profiled."""

    def __init__(
        self,
        every_n: Steps,
        backwardpass_ratio: Amount = 2.0,
        hit_thres: Steps = 5,
        include_vae_encoder: bool = True,
        include_padding: bool = True,
        grad_accum_iter: Steps = 1,  # It is accepted for Cosmos' configs, but every micro-batch is counted.
        hardware_target: HardwareTarget | None = None,
        step_size: Steps = 1,
        barrier_after_run: bool = True,
        run_at_start: bool = False,
    ) -> None:
        super().__init__(every_n, step_size, barrier_after_run, run_at_start)
        if backwardpass_ratio < 0 or hit_thres < 0:
            raise HalationError(f"{backwardpass_ratio=} and {hit_thres=} must be 0 or more")
        if grad_accum_iter < 1:
            raise HalationError(f"grad_accum_iter must be at least 1, not {grad_accum_iter}")
        self.backwardpass_ratio, self.hit_thres, self.hardware_target = backwardpass_ratio, hit_thres, hardware_target
        self.include_vae_encoder, self.include_padding = include_vae_encoder, include_padding

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self._loop, self._warm_until = LoopAdapter(self, model), iteration + self.hit_thres
        if self.every_n:
            self._target = self.hardware_target or find_target(self._loop.device, self._fastest_dtype(self._loop))
            log.info("MFU is measured against %s: %.4g TFLOPS.", self._target.name, self._target.peak_tflops)
            self._start_step()
            self._start_window()

    def on_training_step_batch_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: torch.Tensor, iteration: int = 0
    ) -> None:
        if self.every_n:
            self._works.append(self._work(self._loop.model, output_batch))

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: torch.Tensor, iteration: int = 0
    ) -> None:
        if not self.every_n:
            return
        if not self._works:
            raise HalationError("MFU saw no work in this step; call on_training_step_batch_end after each micro-batch")
        work, began, disturbances = sum(self._works, Work()), self._step_began, self._disturbances
        self._start_step()
        if iteration <= self._warm_until:
            self._start_window()
        else:
            self._done.append(self._flops(work)[2])
            if self._disturbances == disturbances:
                self._steps.append((work, began, self._step_began))
        super().on_training_step_end(model, data_batch, output_batch, loss, iteration)

    def _leave_step_out(self, model: Any, *_: Any, **__: Any) -> None:
        loop = LoopAdapter(self, model)
        loop.clock.disturbances += loop.is_foreign  # Halation's trainer keeps this time apart from the step's.

    on_validation_start = on_save_checkpoint_start = _leave_step_out

    def every_n_impl(
        self, trainer: Any, model: Any, data_batch: Any, output_batch: Any, loss: torch.Tensor, iteration: int
    ) -> None:
        loop = LoopAdapter(self, model, iteration)
        totals, steps = loop.clock.totals, max(len(self._steps), 1)
        now, then = totals(loop.clock.mark()), totals(self._window_began)
        seconds = sum(totals(ended).steady_seconds - totals(began).steady_seconds for _, began, ended in self._steps)
        work = sum((work for work, _, _ in self._steps), Work())
        mine = [len(self._steps), seconds / steps, *(count / steps for count in self._flops(work))]
        gathered = zip(*loop.world.gather((mine, self._done)), strict=True)
        by_rank, by_step = (torch.tensor(part, dtype=torch.float64, device="cpu") for part in gathered)
        if steps := int(by_rank[:, 0].min()):
            seconds = float(by_rank[:, 1].max())  # The slowest rank sets the pace.
            model_flops, vae_flops, hardware_flops = by_rank[:, 2:].mean(0).tolist()
            peak = self._target.peak_tflops * 1e12
            spent = {name: total - then.seconds[name] for name, total in now.seconds.items()}
            imbalance = float((by_step.amax(0).sum() / by_step.mean(0).sum()).nan_to_num(1))
            values = {
                "mfu/avg_flops_per_step": model_flops,
                "mfu/avg_time_per_step_s": seconds,
                "mfu/steps_in_window": steps,
                "mfu/achieved_tflops_per_gpu": model_flops / seconds / 1e12,
                f"mfu/{self._target.name}": model_flops / seconds / peak,
                "mfu/vae_flops_percentage": 100 * vae_flops / model_flops if model_flops else 0,
                **({"mfu/imbalance": imbalance} if len(by_rank) > 1 else {}),
                f"hfu/{self._target.name}": hardware_flops / seconds / peak,
            }
            seen = [name for name in spent if spent[name] or not loop.is_foreign]  # A user's loop marks few phases.
            loop.log(values | {f"time/{name}": spent[name] / sum(spent.values()) for name in seen})
        self._start_window()

    def _fastest_dtype(self, loop: LoopAdapter) -> torch.dtype:
        """Return the fastest arithmetic that any counted part uses. A model that does not say may use autocast."""
        stated = getattr(loop.model, "precision", None)
        used = [stated if isinstance(stated, torch.dtype) else torch.bfloat16]
        if self.include_vae_encoder and not loop.is_foreign and not self.config.data.cache:
            used.append(loop.model.tokenizer.compute_dtype)
        dtypes = (dtype if computes_in(dtype, loop.device) else torch.float32 for dtype in used)
        return min(dtypes, key=lambda dtype: dtype.itemsize)

    def _work(self, model: Any, output: Any) -> Work:
        """Return the work that a micro-batch reports, or compute it from a Cosmos model's configs and token counts."""
        if isinstance(output, Mapping) and isinstance(output.get("work"), Work):
            return output["work"]
        if not isinstance(output, Mapping) or "und_token_length" not in output:
            raise HalationError(f"the step's output has neither a Work nor und_token_length; {_REMEDY}")
        net, language = (required(model, path, _REMEDY) for path in ("net.config", "net.language_model.config"))
        text, names = getattr(language, "text_config", language), flops.OmniMoTModelDescriptor.__annotations__
        sizes = {name: getattr(config, name) for config in (net, text) for name in names if hasattr(config, name)}
        sizes |= {name: required(text, name, _REMEDY) for name in _SIZES}
        shape = flops.get_omni_mot_model_descriptor(**{"use_moe": bool(sizes.get("num_experts")), **sizes})
        batch: dict[str, Any] = {key: output.get(key) for key in ("split_lens", "attn_modes")}
        batch |= {"text_tokens": int(output["und_token_length"]), "freeze_und": getattr(language, "freeze_und", False)}
        for kind in ("vision", "action", "sound"):
            batch[f"{kind}_tokens"] = int(output.get(f"{kind}_token_length") or 0)
            batch[f"{kind}_gen"] = getattr(net, f"{kind}_gen", kind == "vision")
        count = partial(flops.compute_omni_mot_flops_per_batch, shape, 1, include_padding=self.include_padding, **batch)
        checkpointing = getattr(getattr(model, "config", None), "activation_checkpointing", None)
        repeats = getattr(checkpointing, "mode", None) == "full"
        forward, both = count(backwardpass_ratio=0), count()
        shapes = (output.get("vae_pixel_shapes") or ()) if self.include_vae_encoder else ()
        return Work(
            forward_flops=forward,
            backward_flops=both - forward,
            recomputed_flops=count(include_padding=True, use_activation_checkpointing=repeats) - both,
            vae_flops=sum(flops.compute_wan_vae_encoder_flops(1, *shape) for shape in shapes),
        )

    def _flops(self, work: Work) -> tuple[float, float, float]:
        """Return the model's FLOPs, the tokenizer's part of them, and all that the hardware did."""
        # A backward pass is at most twice its forward pass; the ratio scales it from there.
        network = work.forward_flops + work.backward_flops * self.backwardpass_ratio / 2
        padding = 0 if self.include_padding else work.padding_flops * (1 + self.backwardpass_ratio)
        vae = work.vae_flops if self.include_vae_encoder else 0
        return network - padding + vae, vae, network + vae + work.recomputed_flops

    def _start_step(self) -> None:
        self._works: list[Work] = []
        self._step_began, self._disturbances = self._loop.clock.mark(), self._loop.clock.disturbances

    def _start_window(self) -> None:
        self._steps: list[tuple[Work, Mark, Mark]] = []  # Their marks are read at the report, so that no step waits.
        self._done: list[float] = []  # This holds the hardware's FLOPs in each step.
        self._window_began = self._loop.clock.mark()
