"""An exponential moving average of a network's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim.sgd import sgd

from halation.parallel.sharding import local
from halation.sections import Section


class EMAConfig(Section):
    enabled: bool = True
    relative_width: float = Field(default=0.1, gt=0, le=0.28)  # the power profile has none wider than 12^-0.5
    decay: float | None = Field(default=None, gt=0, lt=1)  # a constant decay in place of the power profile


def power_exponent(relative_width: float) -> float:
    """Karras et al. 2024 (EDM2): the gamma with width^2 = (gamma + 1) / ((gamma + 2)^2 (gamma + 3))."""
    inverse_square = relative_width**-2
    return float(np.roots([1, 7, 16 - inverse_square, 12 - inverse_square]).real.max())


class EMA:
    """Of the weights that are trained, sharded as they are."""

    def __init__(self, network: nn.Module, config: EMAConfig) -> None:
        self._live = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self.weights = {name: value.detach().to(torch.float32, copy=True) for name, value in self._live.items()}
        self._constant_decay, self._gamma = config.decay, power_exponent(config.relative_width)
        self._is_applied = False

    def update(self, step: int, skip: Tensor | None = None) -> None:
        """Fold in the weights after optimizer step `step`, counted from 1, unless the device finds `skip` to be 1."""
        decay = self._constant_decay or (1 - 1 / step) ** (self._gamma + 1)
        averages, live = ([*map(local, weights.values())] for weights in (self.weights, self._live))
        # With these settings SGD computes average += lr * (live - average). Unlike a fused lerp, it can be skipped.
        settings: dict[str, Any] = {
            "maximize": True,
            "weight_decay": 1,
            "momentum": 0,
            "dampening": 0,
            "nesterov": False,
        }
        sgd(averages, live, [None] * len(live), fused=True, found_inf=skip, lr=1 - decay, **settings)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Let the network compute with the averages."""
        if self._is_applied:
            yield
            return
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        """Values, not storage: FSDP gathers from memory of its own, of which the parameters are views."""
        for live, average in zip(map(local, self._live.values()), map(local, self.weights.values()), strict=True):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)
            del held  # or two copies would be alive at once
        self._is_applied = not self._is_applied
