"""The element-wise work between a block's matmuls, which runs in float32. It alone is compiled.

Tokens are [B, tokens, width]. A modulation is [B, groups, width], for equal runs of the tokens, such as frames.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def in_groups(x: Tensor, modulation: Tensor) -> Tensor:
    groups = modulation.shape[1]
    return x.unflatten(1, (groups, x.shape[1] // max(groups, 1)))


def modulate(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    gain, shift = gain.float(), shift.float()
    if gain.shape[:2] == (1, 1):  # The norm's own kernel can apply it.
        return F.layer_norm(x.float(), x.shape[2:], gain[0, 0], shift[0, 0], eps).to(x.dtype)
    normalised = in_groups(F.layer_norm(x.float(), x.shape[2:], eps=eps), gain)
    return torch.addcmul(shift[:, :, None], normalised, gain[:, :, None]).flatten(1, 2).to(x.dtype)


def add_gated(x: Tensor, change: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(in_groups(x, gate), in_groups(change, gate), gate[:, :, None]).flatten(1, 2).to(x.dtype)


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def rotate(x: Tensor, weight: Tensor, eps: float, turns: Tensor) -> Tensor:
    """Normalise x, and turn each pair of features as a complex number. `turns` is [1, tokens, 1, pairs, 2]."""
    pairs = normalise(x.float(), weight, eps).unflatten(2, (x.shape[2] // (2 * turns.shape[3]), turns.shape[3], 2))
    if torch.compiler.is_compiling():  # Inductor fuses no complex arithmetic.
        (real, imaginary), (cos, sin) = pairs.unbind(4), turns.unbind(4)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=4)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(2).to(x.dtype)


class WanPasses(NamedTuple):
    modulate: Callable[..., Tensor] = modulate
    add_gated: Callable[..., Tensor] = add_gated
    normalise: Callable[..., Tensor] = normalise
    rotate: Callable[..., Tensor] = rotate

    def compiled(self, **options: Any) -> "WanPasses":
        return WanPasses(*(torch.compile(function, **options) for function in self))
