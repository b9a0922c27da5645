"""What a denoiser and an objective hand each other: a micro-batch as rows of tokens, and a prediction for them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halation.data.batch import Clips
from halation.flops import Work
from halation.transfers import to_device

Tokens = dict[str, Tensor]  # by modality: [N, features], with the samples end to end


def patchify(latents: Clips, patch: int) -> Tensor:
    """Turn a clip [C,T,H,W], or several, into [tokens, patch * patch * C], with zeros after a side's last pixel."""
    if not isinstance(latents, Tensor):
        return torch.cat([patchify(clip, patch) for clip in latents])
    padded = F.pad(latents, (0, -latents.shape[-1] % patch, 0, -latents.shape[-2] % patch))
    patches = padded.unflatten(-1, (-1, patch)).unflatten(-3, (-1, patch))  # [...,C,T,rows,patch,columns,patch]
    return patches.movedim(-6, -1).transpose(-4, -3).flatten(-3).flatten(0, -2)


def mask_weights(masks: Sequence[Tensor], shapes: Sequence[torch.Size], patch: int) -> Tensor:
    """Turn uint8 masks [H,W] into a weight for each value of the tokens: the mean of the pixels under its latent."""
    pairs = zip(masks, shapes, strict=True)
    return patchify(
        [F.adaptive_avg_pool2d(mask[None] / 255, (shape[2], shape[3])).expand(shape) for mask, shape in pairs], patch
    )


def unpatchify(tokens: Tensor, shape: Sequence[int], patch: int) -> Tensor:
    """Return [B,C,T,H,W] for the tokens of clips that all have the `shape` C,T,H,W."""
    channels, frames, height, width = shape
    grid = tokens.reshape(-1, frames, -(-height // patch), -(-width // patch), patch, patch, channels)
    return grid.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)[..., :height, :width]


@dataclass
class Inputs:
    """A micro-batch before noise is added. Every rank of a sequence group holds all of it."""

    clean: Tokens  # float32
    loss_mask: Tokens  # bool: what is noised and predicted, and so is neither given nor padding
    lengths: dict[str, list[int]]  # each sample's tokens, by modality
    shapes: list[torch.Size]  # C,T,H,W of each sample's latents
    condition: Any  # whatever else the family's `predict` needs
    shift: float | Tensor = 1.0  # of the noise levels: one for all samples, or [B]
    weights: dict[str, float] = field(default_factory=dict)  # A loss that is named here is also logged on its own.
    counted: Tokens = field(default_factory=dict)  # bool: the errors that count, where not all of `loss_mask`'s do

    @classmethod
    def of_clips(
        cls, latents: Clips, patch: int, condition: Any, shift: float = 1.0, given_frames: Sequence[int] = ()
    ) -> "Inputs":
        """Cut latents into patches, under the modality `vision`. Each clip's first `given_frames` stay clean."""
        clean, shapes = patchify(latents, patch).float(), [clip.shape for clip in latents]
        lengths = [math.prod(shape[1:]) // patch**2 for shape in shapes]
        mask = torch.ones_like(clean, dtype=torch.bool)
        for rows, shape, given in zip(mask.split(lengths) if given_frames else (), shapes, given_frames, strict=False):
            rows[: len(rows) // shape[1] * given] = False
        return cls({"vision": clean}, {"vision": mask}, {"vision": lengths}, shapes, condition, shift)

    @cached_property
    def samples(self) -> Tokens:
        """The index of each token's sample, [N]."""
        return {name: self._on_device(np.arange(len(each)).repeat(each)) for name, each in self.lengths.items()}

    @cached_property
    def frames(self) -> Tensor:
        """The index of each vision token's latent frame, [N]."""
        clips = zip(self.shapes, self.lengths["vision"], strict=True)
        return self._on_device(np.concatenate([np.arange(shape[1]).repeat(n // shape[1]) for shape, n in clips]))

    def per_token(self, sigma: Tensor, modality: str = "vision") -> Tensor:
        """Return [N, 1] for a noise level of each sample, [B], or of each of its latent frames, [B,T]."""
        samples = self.samples[modality]
        return (sigma[samples] if sigma.ndim == 1 else sigma[samples, self.frames])[:, None]

    def by_shape(self, tokens: Tensor) -> Iterator[tuple[torch.Size, Tensor | slice, Tensor]]:
        """Yield each shape of latents, the index of its samples, and their vision tokens as [B, tokens, features]."""
        if len(self._places) == 1:
            yield self.shapes[0], slice(None), tokens.unflatten(0, (len(self.shapes), -1))
            return
        clips = tokens.split(self.lengths["vision"])
        for shape, places in self._places.items():
            yield shape, self._on_device(places), torch.stack([clips[place] for place in places])

    def joined(self, groups: Sequence[Tensor]) -> Tensor:
        """Undo `by_shape`."""
        if len(groups) == 1:
            return groups[0].flatten(0, 1)
        places = (place for places in self._places.values() for place in places)
        clips = dict(zip(places, (clip for group in groups for clip in group), strict=True))
        return torch.cat([clips[place] for place in range(len(clips))])

    @cached_property
    def _places(self) -> dict[torch.Size, list[int]]:
        places = defaultdict(list)
        for place, shape in enumerate(self.shapes):
            places[shape].append(place)
        return places

    def _on_device(self, values: Any) -> Tensor:
        return to_device(values, self.clean["vision"].device)


@dataclass
class Prediction:
    velocity: Tokens  # float32, for all tokens and the same on every rank of a sequence group
    work: Work  # of the whole micro-batch
    losses: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # auxiliary: each sample's sum and count
    extras: dict[str, Any] = field(default_factory=dict)  # further keys for the output that callbacks get

    def __post_init__(self) -> None:
        if not torch.is_grad_enabled():
            self.work = replace(self.work, backward_flops=0, recomputed_flops=0)


def sum_by_sample(errors: Tensor, counts: Tensor, samples: Tensor, batch_size: int) -> Tensor:
    """Add up two values of each token, [N], into [2, B]. A long clip has more values than float32 can count."""
    rows = torch.stack([errors.double(), counts.double()], dim=1)
    return rows.new_zeros(batch_size, 2).index_add(0, samples, rows).T
