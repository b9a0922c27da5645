"""Which axes of a conv go through Winograd's transforms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from halation.tokenizer.kernels import Filter

TIME, HEIGHT = 1, 2  # axes of [B,T,H,W,C]

# With fewer channels the transforms cost more than the multiplies that they save.
_MIN_CHANNELS = 64
# With fewer pixels a product waits for its weights, of which each transform makes more.
_MIN_PIXELS = 64


class Split(NamedTuple):
    axis: int
    tile: int


Strategy = tuple[Split, ...]  # outermost first; empty for the direct conv


def output_length(x: Tensor, conv: Filter, axis: int) -> int:
    padding = (0, *conv.padding)[axis - 1]
    return (x.shape[axis] + 2 * padding - conv.weight.shape[axis + 1]) // conv.stride[axis - 1] + 1


def _allowed_tiles(dtype: torch.dtype, device: torch.device) -> dict[int, tuple[int, ...]]:
    if dtype.itemsize > 2:
        # cuDNN has Winograd kernels of its own for the spatial axes.
        return {TIME: (2, 4), HEIGHT: (2, 4)} if device.type == "cpu" else {TIME: (2, 4)}
    if device.type != "cpu" or torch.cpu.get_capabilities().get("amx_bf16"):
        return {}  # Matrix units multiply faster than memory can feed the transforms.
    return {TIME: (2,)}  # Anything larger or nested costs 16-bit floats too much precision.


def choose_strategy(x: Tensor, conv: Filter) -> Strategy:
    """A function of shapes and device alone, so that a resumed run computes the same numbers."""
    if min(conv.weight.shape[:2]) < _MIN_CHANNELS or conv.stride != (1, 1, 1):
        return ()
    strategy = []
    pixels = len(x) * math.prod(output_length(x, conv, axis) for axis in (1, 2, 3))
    for axis, tiles in _allowed_tiles(x.dtype, x.device).items():
        length = output_length(x, conv, axis)
        products = {
            tile: math.ceil(length / tile) * (tile + 2)
            for tile in tiles
            if pixels // length * math.ceil(length / tile) >= _MIN_PIXELS
        }
        if conv.weight.shape[axis + 1] == 3 and products and min(products.values()) < 3 * length:
            tile = min(products, key=products.__getitem__)
            strategy.append(Split(axis, tile))
            pixels = pixels // length * math.ceil(length / tile)
    return tuple(strategy)
