"""Encoding one batch of clips on several ranks, each of which takes some of the frames."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import Literal, NamedTuple, get_args
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR, Size, check_frames
from halation.halo import (
    DEFAULT_HALO_LATENTS,
    RankMeta,
    compute_chunk_halo_metas,
    is_exact,
    least_exact_halo,
    require_count,
)
from halation.parallel.sequence import open_link
from halation.tokenizer.agreement import agree, gather_unless_failed, sharing_errors
from halation.tokenizer.memory import Sizes, choose_ring_sizes
from halation.tokenizer.ring import Ring, deal
from halation.tokenizer.stream import chunk_lengths, collect, stream
from halation.tokenizer.tokenizer import WanTokenizer, check_clip

Mode = Literal["ring", "halo"]
_RETURN_GROUPS: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    latents: Tensor  # [B,C,n+1,h,w], the same on every rank
    flops: int  # this rank's, on the latents that it contributes
    repeated_flops: int  # this rank's, on halo frames that another rank encodes too


def encode_parallel(
    tokenizer: WanTokenizer,
    pixels: Tensor,
    group: dist.ProcessGroup | None = None,
    mode: Mode = "ring",
    *,
    halo_latents: int = DEFAULT_HALO_LATENTS,
) -> Tensor:
    """`tokenizer.encode(pixels)`, shared out along time. Every rank of `group` passes the same pixels, and gets all the
    latents. The default group is the whole job, or this process if there is no other.

    The ring computes no frame twice. With "halo", each rank encodes a window that starts `halo_latents` early.
    """
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    shared = _with_others(group)
    return_group = _return_group(shared, tokenizer.device)
    with sharing_errors(shared):
        encoder = ParallelEncoder(tokenizer, group, mode, halo_latents, return_group=return_group)
    # A default budget follows what its device had free, and all ranks must cut the same chunks.
    own = tokenizer.memory_budget
    tokenizer.memory_budget = min(gather_unless_failed(own, shared))
    try:
        return encoder.encode_whole(pixels).latents
    finally:
        tokenizer.memory_budget = own


class ParallelEncoder:
    """For ranks that hold only the frames that they encode. A `group` of None is this process alone."""

    def __init__(
        self,
        tokenizer: WanTokenizer,
        group: dist.ProcessGroup | None,
        mode: Mode = "ring",
        halo_latents: int = DEFAULT_HALO_LATENTS,
        *,
        host_group: dist.ProcessGroup | None = None,
        return_group: dist.ProcessGroup | None = None,
    ) -> None:
        """The last two have the ranks of `group`, which serves in their place at some cost in speed on GPUs."""
        if mode not in get_args(Mode):
            raise HalationError(f"the mode of a parallel encode is 'ring' or 'halo', not {mode!r}")
        self._tokenizer, self._mode = tokenizer, mode
        self._halo_latents = require_count("halo_latents", halo_latents, 0)
        self._group = _with_others(group)
        self._rank, self._ranks = (self._group.rank(), self._group.size()) if self._group else (0, 1)
        self._host_group, self._return_group = host_group or self._group, return_group or self._group
        self._has_warned = False

    def frames_needed(self, size: Size, frames: int) -> list[int]:
        """Which of a clip's frames this rank encodes, in order. It is arithmetic alone, so a forked worker may ask."""
        return [frame for span in self._spans(size, frames) for frame in span]

    def encode(self, own_pixels: Tensor, frames: int) -> Encoded:
        """Every rank calls this with its `frames_needed` of clips that are `frames` long, as [B,3,needed,H,W]."""
        with sharing_errors(self._host_group):
            check_clip(own_pixels, "pixels", 3, least_frames=0)
            size = self._tokenizer.size_of(own_pixels)
            lengths = [len(span) for span in self._spans(size, frames)]
            if own_pixels.shape[2] != sum(lengths):
                raise HalationError(
                    f"of a clip of {frames} frames rank {self._rank} encodes {sum(lengths)}, and was given "
                    f"{own_pixels.shape[2]}; pass those that frames_needed lists"
                )
        return self._encode(own_pixels.split(lengths, dim=2) if lengths else (), len(own_pixels), size, frames)

    def encode_whole(self, pixels: Tensor) -> Encoded:
        """`encode` for a rank that holds all the frames. None of them is copied."""
        with sharing_errors(self._host_group):
            check_clip(pixels, "pixels", 3)
            size, frames = self._tokenizer.size_of(pixels), pixels.shape[2]
            parts = [pixels[:, :, span.start : span.stop] for span in self._spans(size, frames)]
        return self._encode(parts, len(pixels), size, frames)

    def _encode(self, parts: Sequence[Tensor], batch: int, size: Size, frames: int) -> Encoded:
        """`parts` are the pixels of this rank's spans."""
        agree(self._facts(batch, size, frames), self._host_group)
        self._warn_if_inexact(frames)
        latents = self._tokenizer.empty_latents(batch, size, frames).zero_()
        fill = self._fill_by_ring if self._takes_ring(frames) else self._fill_by_window
        flops = fill(latents, parts, size, frames) if parts else (0, 0)
        if self._group:
            # Each latent is zero on all ranks but one, so the sum is exact. Unlike a gather, it needs no second copy.
            dist.all_reduce(latents, group=self._group)
        return Encoded(latents, *flops)

    def _fill_by_ring(self, latents: Tensor, parts: Sequence[Tensor], size: Size, frames: int) -> tuple[int, int]:
        assert self._group and self._return_group
        tokenizer, sizes = self._tokenizer, self._ring_sizes(size)
        chunks = len(deal(frames, self._ranks, sizes.chunk_frames))
        spans = self._spans(size, frames)
        flops = 0
        with tokenizer.running(size, sizes) as plan:
            for results, *own in zip(*(x.split(sizes.clips) for x in (latents, *parts)), strict=True):
                ring = Ring(tokenizer.vae, self._group, self._return_group, chunks)
                steps = ring.stream(tokenizer.encode_step, own, plan)
                for stepped, span in zip(steps, spans, strict=True):
                    flops += collect([stepped], results, start=-(-span.start // TEMPORAL_FACTOR))
        return flops, 0

    def _fill_by_window(self, latents: Tensor, parts: Sequence[Tensor], size: Size, frames: int) -> tuple[int, int]:
        tokenizer, (pixels,), window = self._tokenizer, parts, self._windows(frames)[self._rank]
        sizes = tokenizer.choose_sizes(size, window["raw_frames"], decoding=False)
        # A chunk ends where the halo does, so that its FLOPs are all useful or all repeated.
        halo, lengths = [], chunk_lengths(window["raw_frames"], sizes.chunk_frames)
        if window["drop_latents"]:
            halo = chunk_lengths(tokenizer.get_pixel_num_frames(window["drop_latents"]), sizes.chunk_frames)
            lengths = halo + chunk_lengths(1 + window["raw_frames"] - sum(halo), sizes.chunk_frames)[1:]
        flops = repeated = 0
        with tokenizer.running(size, sizes) as plan:
            for clips, results in zip(pixels.split(sizes.clips), latents.split(sizes.clips), strict=True):
                steps = stream(tokenizer.encode_step, clips, lengths, plan)
                repeated += sum(stepped.flops for stepped in islice(steps, len(halo)))
                flops += collect(steps, results, start=window["keep_start"])
        return flops, repeated

    def _takes_ring(self, frames: int) -> bool:
        """With one rank or one frame, there is a single window and no halo: a plain encode."""
        return self._mode == "ring" and self._ranks > 1 and frames > 1

    def _spans(self, size: Size, frames: int) -> list[range]:
        """The runs of frames that this rank encodes."""
        if self._takes_ring(check_frames(frames)):
            chunks = deal(frames, self._ranks, self._ring_sizes(size).chunk_frames)[self._rank :: self._ranks]
            return chunks if self._rank else [range(1), *chunks]
        window = self._windows(frames)[self._rank]
        return [range(window["raw_start"], window["raw_end"])] if window["raw_frames"] else []

    def _ring_sizes(self, size: Size) -> Sizes:
        vae = self._tokenizer.vae
        # Always as for the tuned path, because switching to it must not move frames that a loader has already read.
        budget = self._tokenizer.working_budget(decoding=False, tuned=True)
        return choose_ring_sizes(vae.shape, size, vae.quant_conv.weight, budget)

    def _windows(self, frames: int) -> list[RankMeta]:
        return compute_chunk_halo_metas(
            total_latent_frames=self._tokenizer.get_latent_num_frames(frames),
            total_raw_frames=frames,
            sp_size=self._ranks,
            halo_latents=self._halo_latents,
            temporal_compression_ratio=TEMPORAL_FACTOR,
        )

    def _facts(self, batch: int, size: Size, frames: int) -> dict[str, object]:
        """All that the messages and the result depend on, bar the pixels' values."""
        tokenizer, sizes = self._tokenizer, self._ring_sizes(size)
        return {
            "the mode": self._mode,
            "halo_latents": self._halo_latents if self._mode == "halo" else None,
            "the shape of the clips": [batch, 3, frames, size.height, size.width],
            "the tokenizer's fingerprint": tokenizer.fingerprint,
            "the tokenizer's dtype": tokenizer.dtype,
            "the dtype that the tokenizer computes in": tokenizer.compute_dtype,
            "the chunk that the tokenizer's memory_budget allows": (
                f"{min(sizes.clips, batch)} x {sizes.chunk_frames} frames" if self._takes_ring(frames) else None
            ),
        }

    def _warn_if_inexact(self, frames: int) -> None:
        shape = self._tokenizer.vae.shape
        if self._mode == "halo" and not self._has_warned and not is_exact(self._windows(frames), shape):
            self._has_warned = True
            log.warning(
                "A halo of %d latents is not exact for %d frames on %d ranks; use %d or more, or the ring.",
                *(self._halo_latents, frames, self._ranks, least_exact_halo(shape)),
            )


def _return_group(group: dist.ProcessGroup | None, device: torch.device) -> dist.ProcessGroup | None:
    """Only NCCL gains by one. Making a group takes every rank of the job, so a part of the job goes without."""
    if group is None or group is not dist.group.WORLD or "nccl" not in dist.get_backend(group) or device.type == "cpu":
        return None
    if group not in _RETURN_GROUPS:
        _RETURN_GROUPS[group] = open_link(dist.new_group(), device)
    return _RETURN_GROUPS[group]


def _with_others(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group, or None where there is nobody to talk to."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise HalationError(f"group must be a process group that this rank belongs to, not {group!r}")
    return group if group and group.size() > 1 else None
