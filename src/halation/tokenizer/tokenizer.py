"""The frozen tokenizer: checked input, normalised latents, and a stream of chunks between them."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from halation.device_memory import free_bytes
from halation.devices import require_compiler, without_tf32
from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR, Size, check_frames, check_size, parse_resolutions
from halation.tokenizer.kernels import Kernels, widen
from halation.tokenizer.memory import DEFAULT_BUDGET, GIB, Sizes, budget_within, choose_sizes, kept_bytes
from halation.tokenizer.stream import Plan, State, Step, Stepped, chunk_lengths, collect, stream
from halation.tokenizer.tuned.ahead import Bucket, build_ahead
from halation.tokenizer.tuned.allocator import reusing_memory
from halation.tokenizer.tuned.jit import compile_passes
from halation.tokenizer.tuned.kernels import TunedKernels
from halation.tokenizer.tuned.passes import Passes
from halation.tokenizer.tuned.ranks import Ranks
from halation.tokenizer.tuned.store import Store, user_cache
from halation.tokenizer.vae import WanVAE

log = logging.getLogger(__name__)


class WanTokenizer:
    """Pixels in [-1, 1] to normalised latents and back. `load_tokenizer` makes one."""

    temporal_compression_factor = TEMPORAL_FACTOR

    def __init__(
        self, vae: WanVAE, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype, fingerprint: str
    ) -> None:
        """`dtype` is that of the results; the arithmetic is in the dtype of `vae`."""
        self.vae = vae.requires_grad_(False).channels_last()
        self.dtype = dtype
        self.fingerprint = fingerprint
        self.device = vae.quant_conv.weight.device
        self.latent_ch = vae.shape.latent_channels
        self.spatial_compression_factor = vae.shape.spatial_factor
        self.compute_dtype = vae.quant_conv.weight.dtype
        wide = widen(vae.quant_conv.bias)
        self._mean, self._std = (wide.new_tensor(values).view(-1, 1, 1, 1) for values in (mean, std))
        self.memory_budget = DEFAULT_BUDGET  # bytes, beyond input, output and weights
        self._tuned: TunedKernels | None = None
        # A process that decodes has usually encoded too.
        self._kept_bytes = {False: kept_bytes(vae.encoder), True: kept_bytes(vae)}  # by whether it is decoding
        self._eager_sizes: set[Size] = set()  # at which the tuned path proved wrong
        self._over_budget: set[Sizes] = set()

    @property
    def fallbacks(self) -> int:
        """How many compiled passes and buckets proved wrong or could not be built, and run in plain PyTorch."""
        return self._tuned.passes.fallbacks + len(self._eager_sizes) if self._tuned else 0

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
        self._tuned = TunedKernels(Passes(compile_passes(dynamic)), self._store(output_dir), self.vae.shape)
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
        with self._frozen(), closing(Ranks(timeout_s)) as ranks:
            self._tuned, wrong = build_ahead(self.vae, buckets, self._store(output_dir), ranks)
        self._eager_sizes |= wrong
        return self

    def encode(self, pixels: Tensor, *, chunk_frames: int | None = None) -> Tensor:
        """[B,3,4n+1,H,W] in [-1, 1] to the normalised posterior mean, [B,C,n+1,H/s,W/s].

        `chunk_frames`, a multiple of 4, trades memory for speed and does not change the result.
        """
        return self.encode_and_count(pixels, chunk_frames=chunk_frames)[0]

    def encode_and_count(self, pixels: Tensor, *, chunk_frames: int | None = None) -> tuple[Tensor, int]:
        """`encode`, and the FLOPs of the convs and attention that it really ran."""
        check_clip(pixels, "pixels", 3)
        latents = self.empty_latents(len(pixels), self.size_of(pixels), pixels.shape[2])
        return latents, self._run(pixels, latents, chunk_frames, decoding=False)

    def decode(self, latents: Tensor, *, chunk_frames: int | None = None) -> Tensor:
        """Normalised latents [B,C,n+1,h,w] to [B,3,4n+1,h*s,w*s], clamped to [-1, 1]."""
        check_clip(latents, "latents", self.latent_ch)
        batch, _, frames, height, width = latents.shape
        factor = self.spatial_compression_factor
        pixels = self._empty(batch, 3, self.get_pixel_num_frames(frames), height * factor, width * factor)
        self._run(latents, pixels, chunk_frames, decoding=True)
        return pixels.clamp_(-1, 1)

    def _run(self, source: Tensor, target: Tensor, chunk_frames: int | None, *, decoding: bool) -> int:
        """Fill `target` a few clips and a chunk at a time, and give the FLOPs."""
        if chunk_frames is not None and (chunk_frames < 1 or chunk_frames % TEMPORAL_FACTOR):
            raise HalationError(f"chunk_frames must be a positive multiple of {TEMPORAL_FACTOR}, not {chunk_frames}")
        _, _, frames, height, width = (target if decoding else source).shape
        size = Size(width, height)
        sizes = self.choose_sizes(size, frames, decoding=decoding)
        step: Step = self._decode_step if decoding else self.encode_step
        longest = (chunk_frames or sizes.chunk_frames) // (TEMPORAL_FACTOR if decoding else 1)
        flops = 0
        with self.running(size, sizes) as plan:
            for clips, results in zip(source.split(sizes.clips), target.split(sizes.clips), strict=True):
                flops += collect(stream(step, clips, chunk_lengths(source.shape[2], longest), plan), results)
        return flops

    # What follows, down to `encode_step`, serves the models and the parallel encode. It is not public.

    def check_size(self, size: Size, name: str) -> None:
        check_size(size, self.spatial_compression_factor, name, "the tokenizer's compression")

    def latent_grid(self, size: Size, frames: int) -> tuple[int, int, int]:
        """Frames, height and width."""
        factor = self.spatial_compression_factor
        return self.get_latent_num_frames(frames), size.height // factor, size.width // factor

    def size_of(self, pixels: Tensor) -> Size:
        size = Size(pixels.shape[-1], pixels.shape[-2])
        self.check_size(size, "the frame size")
        return size

    def empty_latents(self, batch: int, size: Size, frames: int) -> Tensor:
        return self._empty(batch, self.latent_ch, *self.latent_grid(size, frames))

    def fit_budget(self, at_most: float = math.inf) -> None:
        """Set `memory_budget` to a share of what the device has free now."""
        self.memory_budget = int(min(budget_within(free_bytes(self.device)), at_most))

    def working_budget(self, *, decoding: bool, tuned: bool) -> int:
        """What the budget leaves for activations, beside the weights that the tuned path keeps."""
        return self.memory_budget - tuned * self._kept_bytes[decoding]

    def choose_sizes(self, size: Size, frames: int, *, decoding: bool, tuned: bool = False) -> Sizes:
        """For the path that is in use, or for the `tuned` one before it is."""
        budget = self.working_budget(decoding=decoding, tuned=tuned or self._tuned is not None)
        sizes = choose_sizes(self.vae.shape, size, frames, self.vae.quant_conv.weight, budget, decoding=decoding)
        return sizes._replace(peak_bytes=sizes.peak_bytes + self.memory_budget - budget)

    def drop_kept_weights(self) -> None:
        """Free the tuned path's transformed weights. It makes those that it needs again, under the same strategies."""
        if self._tuned:
            self._tuned.drop_weights()

    @contextmanager
    def running(self, size: Size, sizes: Sizes) -> Iterator[Plan]:
        """The plan for steps at this size, and the settings that they run under."""
        self._warn_if_over_budget(size, sizes)
        kernels = self._tuned if self._tuned and size not in self._eager_sizes else Kernels()
        with self._frozen(), reusing_memory() if self._tuned and self.device.type == "cpu" else nullcontext():
            yield Plan(kernels, sizes.piece_bytes, sizes.shortest_piece, owns_state=True)

    def encode_step(self, pixels: Tensor, state: State | None, plan: Plan) -> Stepped:
        stepped = self.vae.encode_step(pixels.to(self.device, self.compute_dtype), state, plan)
        return stepped._replace(output=(stepped.output[:, : self.latent_ch] - self._mean) / self._std)

    def _decode_step(self, latents: Tensor, state: State | None, plan: Plan) -> Stepped:
        raw = latents.to(self.device) * self._std + self._mean
        return self.vae.decode_step(raw.to(self.compute_dtype), state, plan)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _warn_if_over_budget(self, size: Size, sizes: Sizes) -> None:
        if sizes.peak_bytes > self.memory_budget and sizes not in self._over_budget:
            self._over_budget.add(sizes)
            need, budget = sizes.peak_bytes / GIB, self.memory_budget / GIB
            log.warning(
                "At %s the tokenizer needs up to %.3g GiB, which is over its budget of %.3g.", size, need, budget
            )

    def _store(self, output_dir: str | Path | None) -> Store:
        root = user_cache() if output_dir is None else Path(output_dir).expanduser()
        return Store(root / "aot_tokenizer", self.device, self.compute_dtype)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """No gradients, and no lower precision than was asked for: neither the caller's autocast nor cuDNN's TF32."""
        with without_tf32(self.device), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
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
