"""Solvers that carry noise along the flow's velocity to a sample.

Levels and weights are Python floats, so that no step waits for the device. All solvers leave a token whose velocity
is zero exactly as it is, which keeps given frames clean.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from halation.errors import HalationError
from halation.models.flow import shift_sigma
from halation.models.tokens import Tokens

Velocity = Callable[[Tokens, float], Tokens]  # at the tokens, for the noise level that the network is told

_TIMESTEPS = 1000
_HIGHEST_LEVEL = 1 - 1e-6  # Pure noise has no finite log signal-to-noise ratio.


def euler_sample(velocity: Velocity, x: Tokens, steps: int, shift: float) -> Tokens:
    """Integrate from noise at sigma 1 to a sample at sigma 0."""
    for sigma, next_sigma in pairwise(shift_sigma(torch.linspace(1, 0, steps + 1), shift).tolist()):
        x = {name: x[name] + (next_sigma - sigma) * change for name, change in velocity(x, sigma).items()}
    return x


def unipc_sample(velocity: Velocity, x: Tokens, steps: int, shift: float, stop: int | None = None) -> Tokens:
    """Second-order UniPC (Zhao et al., 2023) on estimates of the clean sample, with B(h) = e^h - 1.

    An exact step from level s to level t goes the share 1 - t / s of the way to a weighted mean of the estimates
    between them. The predictor extrapolates that mean from the last two estimates. Once the network has given the
    estimate at t, the corrector takes the step again with all three, at no further call. With `stop`, the result is
    the estimate after so many calls.
    """
    levels, told = _unipc_levels(steps, shift)
    log_snr = [math.log((1 - sigma) / sigma) for sigma in levels]
    estimates: list[Tokens] = []  # newest first

    def step(start: Tokens, index: int, *weights: float) -> Tokens:
        """Go on from level `index`. The weights are those of the older estimates, and the newest has the rest."""
        share, moved = 1 - levels[index + 1] / levels[index], {}
        for name, newest in estimates[0].items():
            others = (weight * (older[name] - newest) for weight, older in zip(weights, estimates[1:], strict=False))
            moved[name] = start[name].lerp(sum(others, newest), share)
        return moved

    corrected = x
    for index, sigma in enumerate(levels):
        estimates = [{name: x[name] - sigma * each for name, each in velocity(x, told[index]).items()}, *estimates[:2]]
        if index == (stop or steps) - 1:
            break
        if index:
            corrected = step(corrected, index - 1, *_corrector_weights(log_snr[max(index - 2, 0) : index + 1]))
        x = step(corrected, index, *_predictor_weights(log_snr[max(index - 1, 0) : index + 2]))
    return estimates[0]  # The last step is of the first order, and goes all the way.


def renoise_sample(
    velocity: Velocity, noise: Callable[[int], Tokens], steps: int, shift: float, stop: int | None = None
) -> Tokens:
    """Estimate the clean sample at each of UniPC's levels, from the last estimate under the next step's noise."""
    estimate: Tokens = {}
    for index, (sigma, told) in enumerate(list(zip(*_unipc_levels(steps, shift), strict=True))[:stop]):
        x = {name: estimate[name].lerp(fresh, sigma) if index else fresh for name, fresh in noise(index).items()}
        estimate = {name: x[name] - sigma * each for name, each in velocity(x, told).items()}
    return estimate


SOLVERS: dict[str, Callable[[Velocity, Tokens, int, float], Tokens]] = {"euler": euler_sample, "unipc": unipc_sample}


def _unipc_levels(steps: int, shift: float) -> tuple[list[float], list[float]]:
    """Return the levels of Wan's pipelines in diffusers, and what the network is told: each cut to a whole timestep."""
    even = torch.from_numpy(np.linspace(1, 1 / _TIMESTEPS, steps + 1)[:-1])
    exact = shift_sigma(even, shift).clamp(max=_HIGHEST_LEVEL)
    levels = exact.float().tolist()
    if len({*levels, 0}) <= steps:
        raise HalationError(f"a shift of {shift:g} makes some of {steps} noise levels equal; use fewer steps, or euler")
    return levels, [int(sigma * _TIMESTEPS) / _TIMESTEPS for sigma in exact.tolist()]


def _predictor_weights(log_snr: list[float]) -> list[float]:
    """Read the line through two estimates at the middle of the step, which lies between the last two of `log_snr`."""
    *earlier, start, end = log_snr
    return [(end - start) / (each - start) / 2 for each in earlier]


def _corrector_weights(log_snr: list[float]) -> list[float]:
    """Return the weights of the estimates at the step's start and before it, which make a parabola's mean exact."""
    *earlier, start, end = log_snr
    if not earlier:
        return [0.5]
    # With u from 0 to 1 over the step, the mean has the density e^(hu). These are its moments of u and u squared.
    h = end - start
    first = -1 / math.expm1(-h) - 1 / h
    second = -1 / math.expm1(-h) - 2 * first / h
    u = (earlier[0] - start) / h
    return [1 - first + (second - first) / u, (second - first) / (u * (u - 1))]
