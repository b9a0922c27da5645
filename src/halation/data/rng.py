"""The random numbers of a micro-batch, which the loader draws ahead of the step that uses them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halation.data.order import derive_seed
from halation.transfers import to_device

_FORKS, _UNIFORM = 2000, 2001  # apart from the streams of tasks, views and stand-ins


class SampleRNG(NamedTuple):
    """Each sample's stream gives its level, its chances and then its noise. Another order changes every loss."""

    seeds: list[int]
    levels: Tensor  # [B], standard normal, from which the noise levels follow
    chances: list[list[float]]  # uniform in [0, 1), and on the host, where a step may branch on them
    noise: Tensor  # standard normal: that of all samples, end to end
    bounds: list[int]  # [B + 1]: where each sample's noise begins
    dropped: Sequence[bool] = ()  # whether each sample loses its class or caption, as `Denoiser.rng` decides

    def noise_of(self, place: int, shape: Sequence[int]) -> Tensor:
        """Return the sample's first values, which do not depend on how many more were drawn."""
        start = self.bounds[place]
        return self.noise[start : start + math.prod(shape)].view(*shape)

    def serves(self, seeds: list[int], lengths: Sequence[int]) -> bool:
        drawn = (stop - start for start, stop in pairwise(self.bounds))
        return self.seeds == seeds and all(have >= need for have, need in zip(drawn, lengths, strict=True))

    def unconditional(self) -> "SampleRNG":
        """Return the same draws, but with every sample's condition dropped."""
        return self._replace(dropped=[True] * len(self.seeds))

    def fork(self, stream: int) -> "SampleRNG":
        """Return as many draws again from another stream of the same seeds, with the same conditions dropped."""
        seeds = [derive_seed(seed, _FORKS, stream) for seed in self.seeds]
        forked = draw(seeds, len(self.chances[0]), np.diff(self.bounds).tolist())
        return forked.to(self.noise.device)._replace(dropped=self.dropped)

    def uniform(self, stream: int, *shape: int) -> Tensor:
        """Return [B, *shape] in [0, 1) on the device, from another stream of the same seeds."""
        values = [np.random.default_rng([seed, _UNIFORM, stream]).random(shape, np.float32) for seed in self.seeds]
        return to_device(np.stack(values), self.noise.device)

    def to(self, device: torch.device) -> "SampleRNG":
        return self._replace(levels=to_device(self.levels, device), noise=to_device(self.noise, device))


def draw(seeds: list[int], chances: int, lengths: Sequence[int]) -> SampleRNG:
    """For each seed, so many `chances` and its length of noise. NumPy draws them, so every device gets the same."""
    bounds = list(accumulate(lengths, initial=0))
    levels, noise, uniform = np.empty(len(seeds), np.float32), np.empty(bounds[-1], np.float32), []
    for place, stream in enumerate(map(np.random.default_rng, seeds)):
        levels[place] = stream.standard_normal(dtype=np.float32)
        uniform.append(stream.random(chances).tolist())
        stream.standard_normal(dtype=np.float32, out=noise[bounds[place] : bounds[place + 1]])
    return SampleRNG(list(seeds), torch.from_numpy(levels), uniform, torch.from_numpy(noise), bounds)


def starting_noise(seeds: list[int], chances: int, lengths: Sequence[int]) -> SampleRNG:
    """Return the draws of sampling, where a seed's stream holds noise alone and no chance ever comes true."""
    noise = [np.random.default_rng(seed).standard_normal(n, np.float32) for seed, n in zip(seeds, lengths, strict=True)]
    never, bounds = [[1.0] * chances] * len(seeds), list(accumulate(lengths, initial=0))
    return SampleRNG(seeds, torch.zeros(len(seeds)), never, torch.from_numpy(np.concatenate(noise)), bounds)
