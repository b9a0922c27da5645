"""The frozen tokenizer, which checks its input, streams it through the VAE in chunks, and normalises the latents."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halation.device_memory import free_bytes, reports_memory
from halation.devices import require_compiler, without_tf32
from halation.errors import HalationError, require_extra
from halation.geometry import TEMPORAL_FACTOR, Size, check_frames, check_size, parse_resolutions
from halation.tokenizer.kernels import Kernels, widen
from halation.tokenizer.memory import DEFAULT_BUDGET, GIB, ChunkSizes, budget_within, choose_sizes, kept_bytes
from halation.tokenizer.stream import ChunkPlan, State, Stepped, chunk_lengths, collect, stream
from halation.tokenizer.tuned.ahead import Bucket, build_ahead
from halation.tokenizer.tuned.allocator import reusing_memory
from halation.tokenizer.tuned.jit import compile_passes
from halation.tokenizer.tuned.kernels import TunedKernels
from halation.tokenizer.tuned.native.library import load_library, serves
from halation.tokenizer.tuned.passes import Passes
from halation.tokenizer.tuned.ranks import Ranks
from halation.tokenizer.tuned.store import Store
from halation.tokenizer.vae import WanVAE

log = logging.getLogger(__name__)


class WanTokenizer:
    """Encodes pixels in [-1, 1] to normalised latents, and decodes them again. `load_tokenizer` makes one."""

    temporal_compression_factor = TEMPORAL_FACTOR

    def __init__(
        self, vae: WanVAE, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype, fingerprint: str
    ) -> None:
        """The results have `dtype`, and the arithmetic runs in the dtype of `vae`."""
        self.vae = vae.requires_grad_(False).channels_last()
        self.dtype, self.compute_dtype, self.device = dtype, vae.quant_conv.weight.dtype, vae.quant_conv.weight.device
        self.fingerprint, self.statistics = fingerprint, (mean, std)
        self.latent_ch, self.spatial_compression_factor = vae.shape.latent_channels, vae.shape.spatial_factor
        self._mean, self._std = (widen(vae.quant_conv.bias).new_tensor(x).view(-1, 1, 1, 1) for x in (mean, std))
        self.memory_budget = DEFAULT_BUDGET  # bytes, beyond input, output and weights
        self.compile_arguments: tuple[bool | None, str | Path | None] | None = None
        self._tuned: TunedKernels | None = None
        self._eager_sizes: set[Size] = set()  # The tuned path proved wrong at these sizes.
        self._over_budget: set[ChunkSizes] = set()

    @property
    def fallbacks(self) -> int:
        """Count the compiled passes and buckets that run in plain PyTorch, because they were wrong or did not build."""
        return self._tuned.fallbacks + len(self._eager_sizes) if self._tuned else 0

    def get_latent_num_frames(self, num_pixel_frames: int) -> int:
        return 1 + (check_frames(num_pixel_frames) - 1) // TEMPORAL_FACTOR

    def get_pixel_num_frames(self, num_latent_frames: int) -> int:
        if num_latent_frames < 1:
            raise HalationError(f"a clip has at least one latent frame, not {num_latent_frames}")
        return 1 + (num_latent_frames - 1) * TEMPORAL_FACTOR

    def compile(self, dynamic: bool | None = False, output_dir: str | Path | None = None) -> "WanTokenizer":
        """Switch to the tuned path, which is built on the first use of each shape. `dynamic` is torch.compile's.

        The measured conv strategies are kept under `output_dir`, or else in the user's cache.
        """
        require_compiler(self.device, "compiling the tokenizer")
        store = Store(output_dir, self.device, self.compute_dtype)
        self._tuned = TunedKernels(Passes(compile_passes(dynamic)), store, self.vae.shape, load_library(store))
        self.compile_arguments = dynamic, output_dir
        return self

    def compile_encode(
        self,
        warmup_resolutions: Iterable[str | int],
        output_dir: str | Path | None = None,
        *,
        batch_size: int = 1,
        max_frames: int | None = None,
        timeout_s: float = 3600,
    ) -> "WanTokenizer":
        """Build the tuned path now for these tiers and sizes, or load it if an earlier process has.

        In a process group every rank must call this; they share the work, and wait `timeout_s` for one another.
        """
        frames = check_frames(5 if max_frames is None else max_frames)
        if batch_size < 1:
            raise HalationError(f"batch_size must be at least 1, not {batch_size}")
        buckets = []
        for size in parse_resolutions(warmup_resolutions):
            self.check_size(size, "a warm-up resolution")
            sizes = self.choose_sizes(size, frames, decoding=False, tuned=True)
            self._warn_if_over_budget(size, sizes)
            longest = sizes.chunk_frames if max_frames is None else min(sizes.chunk_frames, max_frames - 1)
            for clips in sorted({min(batch_size, sizes.clips), batch_size % sizes.clips} - {0}):
                buckets.append(Bucket(size, clips, longest, sizes.piece_bytes, sizes.shortest_piece))
        with _frozen(self.device), closing(Ranks(timeout_s)) as ranks:
            store = Store(output_dir, self.device, self.compute_dtype)
            self._tuned, wrong = build_ahead(self.vae, buckets, store, ranks)
        self._eager_sizes |= wrong
        self.compile_arguments = False, output_dir
        return self

    def as_diffusers(self) -> Any:
        """Return an `AutoencoderKLWan` that shares these weights, and encodes and decodes through this tokenizer."""
        require_extra("diffusers", "diffusers")
        from halation.tokenizer.drop_in import DropIn

        return DropIn(self).vae

    def encode(self, pixels: Tensor, *, chunk_frames: int | None = None) -> Tensor:
        """Encode [B,3,4n+1,H,W] in [-1, 1] to the normalised posterior mean, [B,C,n+1,H/s,W/s].

        `chunk_frames`, a multiple of 4, trades memory for speed and does not change the result.
        """
        return self.encode_and_count(pixels, chunk_frames=chunk_frames)[0]

    def encode_and_count(self, pixels: Tensor, *, chunk_frames: int | None = None) -> tuple[Tensor, int]:
        """Return what `encode` does, and the FLOPs of the convs and the attention that really ran."""
        return self.run(pixels, chunk_frames, decoding=False)

    def decode(self, latents: Tensor, *, chunk_frames: int | None = None) -> Tensor:
        """Decode normalised latents [B,C,n+1,h,w] to [B,3,4n+1,h*s,w*s], clamped to [-1, 1]."""
        return self.run(latents, chunk_frames, decoding=True)[0]

    # The methods below serve the rest of the package, and are not public.

    def run(self, source: Tensor, chunk_frames: int | None, *, decoding: bool, raw: bool = False) -> tuple[Tensor, int]:
        """Encode or decode a few clips and a chunk at a time, and return the result and its FLOPs.

        With `raw`, latents are not normalised, and an encode appends the log-variance to the channels of the mean.
        """
        check_clip(source, *(("latents", self.latent_ch) if decoding else ("pixels", 3)))
        if chunk_frames is not None and (chunk_frames < 1 or chunk_frames % TEMPORAL_FACTOR):
            raise HalationError(f"chunk_frames must be a positive multiple of {TEMPORAL_FACTOR}, not {chunk_frames}")
        if decoding:
            frames = self.get_pixel_num_frames(source.shape[2])
            size = Size(*(source.shape[axis] * self.spatial_compression_factor for axis in (4, 3)))
            shape = (3, frames, size.height, size.width)
        else:
            frames, size = source.shape[2], self.size_of(source)
            shape = ((2 if raw else 1) * self.latent_ch, *self.latent_grid(size, frames))
        target = torch.empty(len(source), *shape, dtype=self.compute_dtype if raw else self.dtype, device=self.device)
        sizes = self.choose_sizes(size, frames, decoding=decoding)
        longest = (chunk_frames or sizes.chunk_frames) // (TEMPORAL_FACTOR if decoding else 1)
        step = partial(self.decode_step if decoding else self.encode_step, raw=raw)
        lengths, flops = chunk_lengths(source.shape[2], longest), 0
        with self.running(size, sizes) as plan:
            for clips, results in zip(source.split(sizes.clips), target.split(sizes.clips), strict=True):
                flops += collect(stream(step, clips, lengths, plan), results)
        if source.requires_grad and torch.is_grad_enabled():
            eager = partial(stream, step, lengths=lengths, plan=replace(plan, kernels=Kernels()))
            target = _Recomputed.apply(source, target, eager, sizes.clips)
        return target.clamp_(-1, 1) if decoding else target, flops

    def check_size(self, size: Size, name: str) -> None:
        check_size(size, self.spatial_compression_factor, name, "the tokenizer's compression")

    def latent_grid(self, size: Size, frames: int) -> tuple[int, int, int]:
        """Return the frames, height and width of a clip's latents."""
        factor = self.spatial_compression_factor
        return self.get_latent_num_frames(frames), size.height // factor, size.width // factor

    def size_of(self, pixels: Tensor) -> Size:
        size = Size(pixels.shape[-1], pixels.shape[-2])
        self.check_size(size, "the frame size")
        return size

    def empty_latents(self, batch: int, size: Size, frames: int) -> Tensor:
        return torch.empty(batch, self.latent_ch, *self.latent_grid(size, frames), dtype=self.dtype, device=self.device)

    def fit_budget(self, at_most: float = math.inf) -> None:
        """Set `memory_budget` to a share of what the device has free now, if the device reports that."""
        budget = budget_within(free_bytes(self.device)) if reports_memory(self.device) else DEFAULT_BUDGET
        self.memory_budget = int(min(budget, at_most))

    def choose_sizes(
        self, size: Size, frames: int, *, decoding: bool, tuned: bool = False, ring: bool = False
    ) -> ChunkSizes:
        """Size the chunks for the path that is in use. With `tuned`, size them for that path before it is built."""
        kept = self.kept_bytes(decoding) if tuned or self._tuned else 0
        like, budget = self.vae.quant_conv.weight, self.memory_budget - kept
        sizes = choose_sizes(self.vae.shape, size, frames, like, budget, decoding=decoding, ring=ring)
        return sizes if ring else sizes._replace(peak_bytes=sizes.peak_bytes + kept)

    def kept_bytes(self, decoding: bool) -> int:
        """A process that decodes has usually encoded too, so the tuned path's copies of both halves count for it."""
        is_native = self._tuned.is_native if self._tuned else serves(self.device, self.compute_dtype)
        return kept_bytes(self.vae if decoding else self.vae.encoder, is_native)

    def drop_kept_weights(self) -> None:
        """Free the tuned path's transformed weights. It makes those that it needs again, under the same strategies."""
        if self._tuned:
            self._tuned.drop_weights()

    @contextmanager
    def running(self, size: Size, sizes: ChunkSizes) -> Iterator[ChunkPlan]:
        """Yield the plan for steps at this size, and hold the settings that they run under."""
        self._warn_if_over_budget(size, sizes)
        kernels = self._tuned if self._tuned and size not in self._eager_sizes else Kernels()
        with _frozen(self.device), reusing_memory() if self._tuned and self.device.type == "cpu" else nullcontext():
            yield ChunkPlan(kernels, sizes.piece_bytes, sizes.shortest_piece, owns_state=True)

    def encode_step(self, pixels: Tensor, state: State | None, plan: ChunkPlan, raw: bool = False) -> Stepped:
        done = self.vae.encode_step(pixels.to(self.device, self.compute_dtype), state, plan)
        return done if raw else done._replace(output=(done.output[:, : self.latent_ch] - self._mean) / self._std)

    def decode_step(self, latents: Tensor, state: State | None, plan: ChunkPlan, raw: bool = False) -> Stepped:
        latents = latents if raw else latents.to(self.device) * self._std + self._mean
        return self.vae.decode_step(latents.to(self.device, self.compute_dtype), state, plan)

    def _warn_if_over_budget(self, size: Size, sizes: ChunkSizes) -> None:
        if sizes.peak_bytes > self.memory_budget and sizes not in self._over_budget:
            self._over_budget.add(sizes)
            message = "At %s the tokenizer needs up to %.3g GiB, which is over its budget of %.3g."
            log.warning(message, size, sizes.peak_bytes / GIB, self.memory_budget / GIB)


class _Recomputed(torch.autograd.Function):
    """Links a finished result to its source. The backward pass computes it again with the plain kernels.

    The forward pass can thus use the tuned kernels, which have no gradients, and it keeps no activations.
    """

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, result: Tensor, eager: Callable[..., Iterable[Stepped]], clips: int
    ) -> Tensor:
        ctx.save_for_backward(source)
        ctx.mark_dirty(result)
        ctx.eager, ctx.clips = eager, clips
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        create_graph, gradients = torch.is_grad_enabled(), list[Tensor]()
        with _frozen(upstream.device), torch.enable_grad():
            for clips, part in zip(ctx.saved_tensors[0].split(ctx.clips), upstream.split(ctx.clips), strict=True):
                result = torch.cat([stepped.output for stepped in ctx.eager(clips)], dim=2)
                gradients += torch.autograd.grad(result, clips, part, create_graph=create_graph)
        return torch.cat(gradients), None, None, None


@contextmanager
def _frozen(device: torch.device) -> Iterator[None]:
    """Turn off gradients, and also the caller's autocast and cuDNN's TF32, which would lower the precision."""
    with without_tf32(device), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def check_clip(clip: Tensor, name: str, channels: int, least_frames: int = 1) -> None:
    if not isinstance(clip, Tensor):
        raise HalationError(f"{name} must be a torch.Tensor, not {type(clip).__name__}")
    if clip.ndim != 5 or clip.shape[1] != channels or clip.shape[2] < least_frames or 0 in (len(clip), *clip.shape[3:]):
        raise HalationError(
            f"{name} must have the shape [batch, {channels}, frames, height, width], not {[*clip.shape]}"
        )
    if not clip.is_floating_point():
        raise HalationError(f"{name} must be floats, not {clip.dtype}; scale 8-bit pixels with x / 127.5 - 1")
