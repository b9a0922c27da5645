"""From a micro-batch's pixels and cache entries to all of its latents, on every rank of a sequence group."""

import math
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from halation.data.batch import Batch, Clips
from halation.data.pixels import encode_clips, stacked
from halation.flops import Work
from halation.geometry import Size
from halation.parallel.sequence import SequenceGroup
from halation.tokenizer import WanTokenizer
from halation.tokenizer.parallel import ParallelEncoder


class Clip(NamedTuple):
    size: Size
    frames: int
    cached: Tensor | None


class MicroBatch(NamedTuple):
    batch: Batch
    clips: list[Clip]
    drawn: list[bool]  # whether each place holds the sample that was drawn for it, and no stand-in or filler
    ends_step: bool


class BatchEncoder:
    """Ranks take whole clips as far as those go round, and share the frames of the rest."""

    def __init__(
        self, tokenizer: WanTokenizer, sequence: SequenceGroup, mode: Literal["ring", "halo"], halo_latents: int
    ) -> None:
        self._tokenizer, self._sequence = tokenizer, sequence
        self._parallel = None
        if sequence.size > 1:
            self._parallel = ParallelEncoder(
                tokenizer,
                sequence.group,
                mode,
                halo_latents,
                host_group=sequence.host_group,
                return_group=sequence.return_group,
            )

    def frames_needed(self, place: int, places: int, size: Size, frames: int) -> list[int] | None:
        owner = self._owner(place, places, frames)
        if owner is None and self._parallel:
            return self._parallel.frames_needed(size, frames)
        return None if owner == self._sequence.rank else []

    def encode(self, micro: MicroBatch) -> tuple[Clips, Work]:
        clips, pixels = micro.clips, micro.batch["pixels"]
        owners = {place: self._owner(place, len(clips), clip.frames) for place, clip in enumerate(clips)}
        live = [place for place, clip in enumerate(clips) if clip.cached is None]
        held = [p for p in live if self.frames_needed(p, len(clips), clips[p].size, clips[p].frames) != []]
        own = [place for place in held if owners[place] is not None]
        frames_of = dict(zip(held, pixels, strict=True))
        encoded, flops = encode_clips(self._tokenizer, pixels if own == held else [frames_of[place] for place in own])
        latents = {place: clip.cached for place, clip in enumerate(clips) if clip.cached is not None}
        latents.update(zip(own, encoded, strict=True))
        work = Work(vae_flops=flops)
        if self._parallel:
            self._exchange({place: clips[place] for place in live if owners[place] is not None}, latents)
            for place in (place for place in live if owners[place] is None):
                size, frames, _ = clips[place]
                nothing = torch.empty(3, 0, size.height, size.width, device=self._tokenizer.device)
                shared = self._parallel.encode(frames_of.get(place, nothing)[None], frames)
                latents[place] = shared.latents[0]
                work += Work(vae_flops=shared.flops, recomputed_flops=shared.repeated_flops)
        return stacked([latents[place] for place in range(len(clips))]), work

    def _owner(self, place: int, places: int, frames: int) -> int | None:
        ranks = self._sequence.size
        return place % ranks if frames == 1 or place < places - places % ranks else None

    def _exchange(self, whole: dict[int, Clip], latents: dict[int, Tensor]) -> None:
        """One sum, to which each rank adds its own latents and zeros for the others'."""
        tokenizer = self._tokenizer
        shapes = [(tokenizer.latent_ch, *tokenizer.latent_grid(size, frames)) for size, frames, _ in whole.values()]
        lengths = [math.prod(shape) for shape in shapes]
        flat = torch.zeros(sum(lengths), dtype=tokenizer.dtype, device=tokenizer.device)
        for place, part, shape in zip(whole, flat.split(lengths) if whole else (), shapes, strict=True):
            if place in latents:
                part.view(shape).copy_(latents[place])
            latents[place] = part.view(shape)
        if whole:
            dist.all_reduce(flat, group=self._sequence.group)
