"""AdamW with its schedule and clipping."""

import math
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from halation.parallel.sharding import whole
from halation.sections import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-4
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None  # the step at which a cosine reaches `final_lr_ratio`; constant without
    final_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    grad_clip: PositiveFloat | None = 1.0

    def rate(self, step: int) -> float:
        """The learning rate of optimizer step `step`, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay_steps is None:
            return self.lr
        done = min((step - self.warmup_steps) / max(self.decay_steps - self.warmup_steps, 1), 1)
        return self.lr * (self.final_lr_ratio + (1 - self.final_lr_ratio) * (1 + math.cos(math.pi * done)) / 2)


class Update(NamedTuple):
    """Both are scalars on the device."""

    grad_norm: Tensor  # before clipping
    skip: Tensor  # 1.0 if the weights were left as they were, and otherwise 0.0


class Optimizer:
    def __init__(self, network: nn.Module, config: OptimizerConfig) -> None:
        self._config = config
        self._parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self._adam = torch.optim.AdamW(
            self._parameters.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def step(self, step: int, loss: Tensor) -> Update:
        """Apply and clear the gradients. If their norm or the loss is not finite, the device applies nothing."""
        gradients = [value.grad for value in self._parameters.values() if value.grad is not None]
        norm = whole(nn.utils.get_total_norm(gradients))
        skip = (norm + loss).isfinite().logical_not().float()
        if self._config.grad_clip:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), self._config.grad_clip, norm)
        self._adam.param_groups[0]["lr"] = self._config.rate(step)
        self._adam.found_inf = skip  # type: ignore[attr-defined]  # as PyTorch's gradient scaler tells it
        self._adam.step()
        self._adam.zero_grad()
        return Update(norm, skip)

    def state_dict(self) -> dict[str, Tensor]:
        """Adam's moments and step counts, as `<parameter>/<kind>`. Settings always come from the config."""
        return {
            f"{name}/{kind}": value
            for name, parameter in self._parameters.items()
            for kind, value in self._adam.state.get(parameter, {}).items()
        }

    def new_state(self, key: str) -> Tensor:
        """The tensor that `state_dict` will hold under `key`, for a checkpoint to fill."""
        name, kind = key.split("/")
        parameter = self._parameters[name]
        value = torch.zeros((), device=parameter.device) if kind == "step" else torch.zeros_like(parameter)
        self._adam.state[parameter][kind] = value
        return value
