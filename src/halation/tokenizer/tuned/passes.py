"""The element-wise passes, which are all that gets compiled, and the check that each one passes before it is trusted.

A pass takes contiguous tensors of a fixed rank and no weights beyond a vector. One compiled form therefore serves every
layer, bucket, batch size and chunk length, in the encoder and the decoder.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from halation.tokenizer import kernels
from halation.tokenizer.tuned import winograd

Function = Callable[..., list[Tensor]]

log = logging.getLogger(__name__)


class Recipe(NamedTuple):
    function: Function
    axes: tuple[str, ...]  # of each argument; axes with the same letter have the same length
    tile: int | None = None  # of the Winograd transform that it belongs to


def _activate(gain: Tensor, x: Tensor, history: Tensor | None = None) -> list[Tensor]:
    return [kernels.activate(x, gain, history)]


RECIPES = {"activate": Recipe(_activate, ("c", "rc")), "activate_after": Recipe(_activate, ("c", "brc", "bhc"))}
for _tile in winograd.TRANSFORMS:
    _join, _products = partial(winograd.transform_output, tile=_tile), ("brc",) * (_tile + 2)
    RECIPES |= {
        f"spread{_tile}_pad0": Recipe(partial(winograd.transform_data, tile=_tile, padding=0), ("blr",), _tile),
        f"spread{_tile}_pad1": Recipe(partial(winograd.transform_data, tile=_tile, padding=1), ("blr",), _tile),
        f"join{_tile}": Recipe(_join, ("c", *_products), _tile),
        f"join{_tile}_residual": Recipe(_join, ("c", *_products, "btrc"), _tile),
    }


def differs(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """By relative L2 distance. Values that should be non-finite may be anything."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return True
    finite = expected.isfinite()
    error, size = (torch.linalg.vector_norm(kernels.widen(x).where(finite, 0)) for x in (actual - expected, expected))
    return not bool(error <= tolerance * size)


class Passes:
    """Runs each pass compiled, once it has agreed with plain PyTorch on inputs of the same shapes."""

    def __init__(self, compiled: dict[str, Function]) -> None:
        self.fallbacks = 0
        self._compiled = dict(compiled)
        self._trusted: set[tuple[object, ...]] = set()

    def run(self, name: str, *inputs: Tensor) -> list[Tensor]:
        # A package would silently misread other strides, and torch.compile would guard on a view's base.
        inputs = tuple(tensor.contiguous().detach() for tensor in inputs)
        plain = RECIPES[name].function
        if name not in self._compiled:
            return plain(*inputs)
        outputs = self._compiled[name](*inputs)
        variant = (name, *(tensor.shape for tensor in inputs))
        if variant not in self._trusted:
            expected = plain(*inputs)
            # Both round once from float32, so 16-bit results differ in a last bit here and there.
            tolerance = max(torch.finfo(inputs[0].dtype).eps, 1e-5)
            if len(outputs) != len(expected) or any(map(partial(differs, tolerance=tolerance), outputs, expected)):
                del self._compiled[name]
                self.note_fallback(f"The compiled pass {name} gives wrong results for {[*inputs[-1].shape]}")
                return expected
            self._trusted.add(variant)
        return outputs

    def note_fallback(self, reason: str) -> None:
        self.fallbacks += 1
        log.warning("%s; it runs in plain PyTorch instead, which is slower.", reason)
