"""Latents, actions and sound as rows of tokens, with their places in time and space."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halation.geometry import TEMPORAL_FACTOR
from halation.models.tokens import patchify

PATCH = 2
BASE_FPS = 24.0  # At this frame rate, latent frames are one position apart.


class Part(NamedTuple):
    """One modality of one sample."""

    values: Tensor  # [N, features]
    loss_mask: Tensor  # bool [N, features]: what is noised and predicted, so neither given nor padding
    positions: Tensor  # [N, 3] on the CPU: time from the clip's start, row, column
    counted: Tensor | None = None  # the part of `loss_mask` that lies within a robot's episode, if not all does


def patch_grid(frames: int, height: int, width: int) -> tuple[int, int, int]:
    return frames, -(-height // PATCH), -(-width // PATCH)


def vision_tokens(latents: Tensor, fps: float, given_frames: int, base_fps: float) -> Part:
    loss_mask = torch.ones_like(latents, dtype=torch.bool)
    loss_mask[:, :given_frames] = False
    positions = _positions(patch_grid(*latents.shape[1:]), fps / TEMPORAL_FACTOR, base_fps / TEMPORAL_FACTOR, first=0)
    return Part(patchify(latents.float(), PATCH), patchify(loss_mask, PATCH), positions)


def action_tokens(actions: Tensor, fps: float, features: int, given: bool, base_fps: float) -> Part:
    """An action takes the time at which it ends, on the video's clock."""
    padding = (0, features - actions.shape[1])
    loss_mask = F.pad(torch.full_like(actions, not given, dtype=torch.bool), padding)
    positions = _positions((len(actions), 1, 1), fps, base_fps / TEMPORAL_FACTOR, first=1)
    return Part(F.pad(actions, padding), loss_mask, positions)


def sound_tokens(values: Tensor, rate: float, base_fps: float) -> Part:
    """As in Cosmos3, the clock of sound runs TEMPORAL_FACTOR times as fast as that of video."""
    positions = _positions((len(values), 1, 1), rate, base_fps, first=0)
    return Part(values, torch.ones_like(values, dtype=torch.bool), positions)


def grid_places(grid: tuple[int, int, int]) -> Tensor:
    """Return positions that count frames or steps, on no clock."""
    return _positions(grid, 1, 1, first=0)


@lru_cache(256)
def _positions(grid: tuple[int, int, int], steps_a_second: float, positions_a_second: float, first: int) -> Tensor:
    times, rows, columns = (torch.arange(count, dtype=torch.float32) for count in grid)
    times = (times + first) / steps_a_second * positions_a_second if len(times) > 1 else times + first
    return torch.cartesian_prod(times, rows, columns)
