"""Wan's rotary positions, worked out from the frames' numbers, so that no table limits a clip's length."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from halation.transfers import to_device

_THETA = 10_000.0


def turns_at(times: Sequence[Sequence[int]], grid: tuple[int, int], features: int, device: torch.device) -> Tensor:
    """Return the cosines and sines, [B, tokens, 1, pairs, 2], for each sample's frames on a grid of patches."""
    in_space = features // 6
    axes = ((times, features // 2 - 2 * in_space), (range(grid[0]), in_space), (range(grid[1]), in_space))
    time, rows, columns = (_turns(np.asarray(places), pairs, device) for places, pairs in axes)
    parts = time[:, :, None, None], rows[:, None], columns
    whole = torch.cat([part.expand(*time.shape[:2], *grid, -1, 2) for part in parts], dim=4)
    return whole.flatten(1, 3)[:, :, None]


def _turns(places: np.ndarray, pairs: int, device: torch.device) -> Tensor:
    """In float32, the angles of an hour's frames would be off in the third digit."""
    angles = places[..., None] * _THETA ** -(np.arange(pairs) / pairs)
    return to_device(np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32), device)
