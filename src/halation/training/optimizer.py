"""AdamW with its schedule and clipping."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from halation.errors import HalationError, first_few
from halation.limits import MAX_FACTOR, MAX_STEPS
from halation.parallel.sharding import whole
from halation.sections import Factor, Section
from halation.training.adam8bit import AdamW8bit, block_length

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    kind: Literal["adamw", "adamw8bit"] = "adamw"
    lr: NonNegativeFloat = Field(default=1e-4, le=1e40)  # One that overflows is a way to try out a divergence.
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = Field(default=0.0, le=MAX_FACTOR)
    warmup_steps: NonNegativeInt = Field(default=0, le=MAX_STEPS)
    # the step at which a cosine reaches `final_lr_ratio`; constant without
    decay_steps: PositiveInt | None = Field(default=None, le=MAX_STEPS)
    final_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    grad_clip: PositiveFloat | None = Field(default=1.0, le=1e15)
    lr_multipliers: dict[str, Factor] = Field(default_factory=dict)  # by a part of a parameter's name

    def multiplier_key(self, name: str) -> str | None:
        return next((key for key in self.lr_multipliers if key in name), None)

    def check_multipliers(self, names: list[str]) -> None:
        used = set(map(self.multiplier_key, names))
        for key in (key for key in self.lr_multipliers if key not in used):
            if any(key in name for name in names):
                raise HalationError(f"optimizer.lr_multipliers: earlier keys take all that {key} matches; put it first")
            kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".0.", name).rpartition(".")[0] or name for name in names))
            raise HalationError(
                f"optimizer.lr_multipliers: no trained parameter's name contains {key}; they are {first_few(kinds, 20)}"
            )

    def rate(self, step: int) -> float:
        """The learning rate of optimizer step `step`, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay_steps is None:
            return self.lr
        done = min((step - self.warmup_steps) / max(self.decay_steps - self.warmup_steps, 1), 1)
        return self.lr * (self.final_lr_ratio + (1 - self.final_lr_ratio) * (1 + math.cos(math.pi * done)) / 2)


def state_bytes(config: OptimizerConfig, shape: Sequence[int]) -> int:
    """Return the bytes of the two moments of a parameter that has this shape."""
    values, length = math.prod(shape), block_length(shape) if config.kind == "adamw8bit" else 0
    return 2 * (values + 4 * values // length if length else 4 * values)


class Optimizer:
    """`prefix` goes before the names that `lr_multipliers` sees."""

    def __init__(self, network: nn.Module, config: OptimizerConfig, prefix: str = "") -> None:
        self.config = config
        self._parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self.names, by_factor = [prefix + name for name in self._parameters], dict[float, list[Tensor]]()
        for name, value in zip(self.names, self._parameters.values(), strict=True):
            key = config.multiplier_key(name)
            by_factor.setdefault(1.0 if key is None else config.lr_multipliers[key], []).append(value)
        groups = [{"params": values, "lr_multiplier": factor} for factor, values in by_factor.items()]
        self.adam: torch.optim.Optimizer = (
            AdamW8bit(groups, config.betas, config.weight_decay)
            if config.kind == "adamw8bit"
            else torch.optim.AdamW(groups, betas=config.betas, weight_decay=config.weight_decay, fused=True)
        )

    def schedule(self, step: int) -> None:
        for group in self.adam.param_groups:
            group["lr"] = self.config.rate(step) * group["lr_multiplier"]

    def clip(self) -> Tensor:
        """Return the norm that the gradients had before."""
        gradients = [value.grad for value in self._parameters.values() if value.grad is not None]
        norm = whole(nn.utils.get_total_norm(gradients))
        if self.config.grad_clip:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), self.config.grad_clip, norm)
        return norm

    def step(self, skip: Tensor) -> None:
        """Apply the gradients, unless the device finds `skip` to be 1."""
        self.adam.found_inf = skip  # type: ignore[attr-defined]  # as PyTorch's gradient scaler tells it
        self.adam.step()

    def update(self, step: int, loss: Tensor) -> Tensor:
        """Do all of that and clear the gradients, in a loop that has no hooks. Return 1 if the step was skipped."""
        self.schedule(step)
        self.step(skip := (self.clip() + loss).isfinite().logical_not().float())
        self.adam.zero_grad()
        return skip

    def state_dict(self) -> dict[str, Tensor]:
        """Adam's moments and step counts, as `<parameter>/<kind>`. Settings always come from the config."""
        return {
            f"{name}/{kind}": value
            for name, parameter in self._parameters.items()
            for kind, value in self.adam.state.get(parameter, {}).items()
        }

    def new_state(self, key: str) -> Tensor:
        """The tensor that `state_dict` will hold under `key`, for a checkpoint to fill."""
        name, kind = key.split("/")
        parameter = self._parameters[name]
        if isinstance(self.adam, AdamW8bit):
            value = self.adam.new_state(parameter, kind)
        else:
            value = torch.zeros((), device=parameter.device) if kind == "step" else torch.zeros_like(parameter)
        self.adam.state[parameter][kind] = value
        return value
