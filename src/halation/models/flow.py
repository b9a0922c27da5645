"""Rectified flow: x = sigma * noise + (1 - sigma) * clean, whose velocity is noise - clean."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from halation.errors import HalationError
from halation.transfers import to_device


def starting_noise(seeds: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """[B, *shape], from which sampling starts. Neither a sample's neighbours nor the device can change its values."""
    return to_device(
        np.stack([np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in seeds]), device
    )


def shift_sigma(sigma: Tensor, shift: float | Tensor) -> Tensor:
    """A shift above 1 spends more of the schedule at high noise, which large pictures need."""
    return shift * sigma / (1 + (shift - 1) * sigma)


def logit_normal_sigma(levels: Tensor, shift: float | Tensor) -> Tensor:
    """Noise levels from standard normal draws."""
    return shift_sigma(levels.sigmoid(), shift)


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """The noisy input, and the velocity to predict from it."""
    return torch.lerp(clean, noise, sigma.view(-1, *[1] * (clean.ndim - 1))), noise - clean


def check_sampler(num_steps: int, cfg_scale: float, seed: int) -> None:
    if num_steps < 1 or seed < 0:
        raise HalationError(f"sampling needs a step or more and a seed of 0 or more; got {num_steps} and {seed}")
    if not math.isfinite(cfg_scale):
        raise HalationError(f"sampling needs a finite scale of guidance, not {cfg_scale}")


def integrate(velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor, steps: int, shift: float) -> Tensor:
    """Euler's method from noise at sigma 1 to a sample at sigma 0."""
    x = noise
    for sigma, next_sigma in pairwise(shift_sigma(torch.linspace(1, 0, steps + 1, device=x.device), shift)):
        x = x + (next_sigma - sigma) * velocity(x, sigma.expand(len(x)))
    return x
