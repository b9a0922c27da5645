"""The random numbers of a micro-batch, which the loader draws ahead of the step that uses them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halation.transfers import to_device


class Draws(NamedTuple):
    """Each sample's stream gives its level, its chances and then its noise. Another order changes every loss."""

    seeds: list[int]
    levels: Tensor  # [B], standard normal, from which the noise levels follow
    chances: list[list[float]]  # uniform in [0, 1), and on the host, where a step may branch on them
    noise: Tensor  # standard normal: that of all samples, end to end
    bounds: list[int]  # [B + 1]: where each sample's noise begins

    def noise_of(self, place: int, shape: Sequence[int]) -> Tensor:
        """The sample's first values, which do not depend on how many more were drawn."""
        start = self.bounds[place]
        return self.noise[start : start + math.prod(shape)].view(*shape)

    def serve(self, seeds: list[int], lengths: Sequence[int]) -> bool:
        drawn = (stop - start for start, stop in pairwise(self.bounds))
        return self.seeds == seeds and all(have >= need for have, need in zip(drawn, lengths, strict=True))

    def to(self, device: torch.device) -> "Draws":
        return self._replace(levels=to_device(self.levels, device), noise=to_device(self.noise, device))


def draw(seeds: list[int], chances: int, lengths: Sequence[int]) -> Draws:
    """For each seed, so many `chances` and its length of noise. NumPy draws them, so every device gets the same."""
    bounds = list(accumulate(lengths, initial=0))
    levels, noise, uniform = np.empty(len(seeds), np.float32), np.empty(bounds[-1], np.float32), []
    for place, stream in enumerate(map(np.random.default_rng, seeds)):
        levels[place] = stream.standard_normal(dtype=np.float32)
        uniform.append(stream.random(chances).tolist())
        stream.standard_normal(dtype=np.float32, out=noise[bounds[place] : bounds[place + 1]])
    return Draws(list(seeds), torch.from_numpy(levels), uniform, torch.from_numpy(noise), bounds)
