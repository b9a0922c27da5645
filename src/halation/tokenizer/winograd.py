"""Winograd's minimal filtering F(m, 3) along one axis: m outputs of a 3-tap filter from m + 2 products, not 3m.

After Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks": y = A^T [(G g) * (B^T d)]. Each product is
itself a conv over the other axes, so the scheme nests.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halation.tokenizer.kernels import widen

Matrix = tuple[tuple[float, ...], ...]


class Transforms(NamedTuple):
    data: Matrix  # B^T
    filter: Matrix  # G
    output: Matrix  # A^T


def _toom_cook(*points: float) -> Transforms:
    """The transforms that evaluate polynomials at `points` and at infinity."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    def rows(matrix: np.ndarray) -> Matrix:
        return tuple(tuple(float(value) if abs(value) > 1e-12 else 0.0 for value in row) for row in matrix)

    products = len(points) + 1
    interpolation = np.linalg.inv(evaluation(products))
    return Transforms(rows(interpolation.T), rows(evaluation(3)), rows(evaluation(products - 2).T))


# By tile length m. Points near 2/3 and 3/2 give F(4,3) about half the rounding error of the usual 1 and 2.
TRANSFORMS = {2: _toom_cook(0, 1, -1), 4: _toom_cook(0, 0.625, -0.625, 1.5, -1.5)}


def _combine(matrix: Matrix, terms: list[Tensor]) -> list[Tensor]:
    """`matrix @ terms`, spelt out so that the compiler makes one pass of it and skips the zeros."""
    sums = []
    for row in matrix:
        first, *others = (term * factor for term, factor in zip(terms, row, strict=True) if factor)
        sums.append(sum(others, first))
    return sums


def _every(x: Tensor, axis: int, start: int, step: int, count: int) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, start + (count - 1) * step + 1, step),)]


def _pad(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (before, after)) if before or after else x


def transform_filter(weight: Tensor, axis: int, tile: int) -> list[Tensor]:
    """Three taps along `axis` to `tile + 2` filters of one tap."""
    return _combine(TRANSFORMS[tile].filter, list(widen(weight).split(1, axis)))


def transform_data(x: Tensor, axis: int, tile: int, padding: int) -> list[Tensor]:
    """The `tile + 2` inputs of the products, each with one entry a tile along `axis`. Zeros fill the last tile."""
    outputs = x.shape[axis] + 2 * padding - 2
    tiles = (outputs + tile - 1) // tile
    padded = _pad(widen(x), axis, padding, padding + tiles * tile - outputs)
    window = [_every(padded, axis, start, tile, tiles) for start in range(tile + 2)]
    return [part.to(x.dtype).contiguous() for part in _combine(TRANSFORMS[tile].data, window)]


def transform_output(
    products: list[Tensor], axis: int, outputs: int, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    """Join the products into `outputs` entries along `axis`, adding the bias and the residual in the same pass."""
    tile, tiles = len(products) - 2, products[0].shape[axis]
    phases = _combine(TRANSFORMS[tile].output, [widen(product) for product in products])
    if bias is not None:
        phases = [phase + bias for phase in phases]
    if residual is not None:
        residual = _pad(residual, axis, 0, tiles * tile - outputs)
        phases = [phase + _every(residual, axis, start, tile, tiles) for start, phase in enumerate(phases)]
    joined = torch.stack([phase.to(products[0].dtype) for phase in phases], axis + 1).flatten(axis, axis + 1)
    return joined.narrow(axis, 0, outputs).contiguous()
