"""Initial weights, a tensor at a time, so that a rank can keep its shard of each and drop the rest."""

import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from halation.models.mot.architecture import Architecture
from halation.models.mot.language_model import LanguageModel
from halation.models.mot.network import OmniMoT
from halation.models.mot.published import Published


def initial_weights(
    shape: Architecture, seed: int, start: Published | LanguageModel | None
) -> Iterator[tuple[str, Tensor]]:
    with torch.device("meta"):
        sizes = {name: value.shape for name, value in OmniMoT(shape).state_dict().items()}
    if isinstance(start, Published):
        start.check_fit(sizes)
    for name, size in sizes.items():
        pretrained = start.weight(name, size) if start else None
        yield name, _draw(name, size, shape, seed) if pretrained is None else pretrained


def _draw(name: str, size: torch.Size, shape: Architecture, seed: int) -> Tensor:
    if "bias" in name or "proj_out" in name or "modality_embed" in name:
        return torch.zeros(size)  # The first velocity is zero.
    if "norm" in name:
        return torch.ones(size)
    # Every layer keeps the scale of its input, and all residual branches together add about as much again.
    inputs = {"embed_tokens.weight": 1, "action_proj_in.fc.weight": shape.action_dim}.get(name, size[-1])
    is_residual = any(part in name for part in ("to_out", "to_add_out", "down_proj"))
    variance = 1 / inputs / (2 * shape.num_hidden_layers if is_residual else 1)
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(size, np.float32)
    return torch.from_numpy(values).mul_(math.sqrt(variance))
