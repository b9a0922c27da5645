"""Wan attends to the zeros that pad its text. They all give the same key and value, so two can stand for them all."""

import math

import torch
from torch import Tensor

from halation.models.wan.text_encoder import TEXT_TOKENS

KEY_MULTIPLE = 64  # Few lengths mean few kernels to choose, and a GPU's attention wants an aligned mask.
_STEPS = 32  # bfloat16 holds every 32nd part of a number below 8.


def keys_for(tokens: int, multiple: int = KEY_MULTIPLE) -> int:
    """Return how many rows of the padded text are needed, if the longest caption has so many tokens."""
    return min(-(-(tokens + 2) // multiple) * multiple, TEXT_TOKENS)


def log_weights(keys: int, like: Tensor) -> Tensor | None:
    """Return what to add to the scores of the first `keys` rows, so that the last two count for all that follow.

    One weight would be up to 1.6% off in bfloat16. So the first is one that it holds, and the second is the remainder.
    """
    if keys == TEXT_TOKENS:
        return None
    copies = TEXT_TOKENS - keys + 2
    first = math.floor(math.log(copies - 1) * _STEPS) / _STEPS
    scores = torch.zeros(1, 1, 1, keys, dtype=like.dtype, device=like.device)
    scores[..., -2].fill_(first)
    scores[..., -1].fill_(math.log(copies - math.exp(first)))
    return scores
