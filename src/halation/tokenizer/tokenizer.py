"""The frozen tokenizer: checked input, normalised latents, and a stream of chunks between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from halation.devices import require_compiler
from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR, Size, check_frames, check_size
from halation.tokenizer.kernels import Kernels, widen
from halation.tokenizer.layers import State
from halation.tokenizer.tuned import TunedKernels
from halation.tokenizer.vae import Stepped, WanVAE, stream

# Long chunks spread the cost of reading the deep layers' weights; this bounds the widest activation of one.
_CHUNK_BYTES = 256 * 2**20
_MAX_CHUNK_LATENTS = 4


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
        self._kernels = Kernels()

    def get_latent_num_frames(self, num_pixel_frames: int) -> int:
        return 1 + (check_frames(num_pixel_frames) - 1) // TEMPORAL_FACTOR

    def get_pixel_num_frames(self, num_latent_frames: int) -> int:
        if num_latent_frames < 1:
            raise HalationError(f"a clip has at least one latent frame, not {num_latent_frames}")
        return 1 + (num_latent_frames - 1) * TEMPORAL_FACTOR

    def compile(self, dynamic: bool | None = False) -> "WanTokenizer":
        """Switch to the tuned path, which is built on the first use of each shape. `dynamic` is torch.compile's."""
        require_compiler(self.device, "compiling the tokenizer")
        self._kernels = TunedKernels(dynamic)
        return self

    def encode(self, pixels: Tensor, *, chunk_frames: int | None = None) -> Tensor:
        """[B,3,4n+1,H,W] in [-1, 1] to the normalised posterior mean, [B,C,n+1,H/s,W/s].

        `chunk_frames`, a multiple of 4, trades memory for speed and does not change the result.
        """
        return self.encode_and_count(pixels, chunk_frames=chunk_frames)[0]

    def encode_and_count(self, pixels: Tensor, *, chunk_frames: int | None = None) -> tuple[Tensor, int]:
        """`encode`, and the FLOPs of the convs and attention that it really ran."""
        _check_clip(pixels, "pixels", 3)
        batch, _, frames, height, width = pixels.shape
        factor = self.spatial_compression_factor
        check_size(Size(width, height), factor, "the frame size", "the tokenizer's compression")
        latents = self._empty(
            batch, self.latent_ch, self.get_latent_num_frames(frames), height // factor, width // factor
        )
        length = TEMPORAL_FACTOR * self._chunk_latents(chunk_frames, latents, self.vae.shape.width)
        with self._frozen():
            return latents, _collect(stream(self._encode_step, pixels, length, self._kernels), latents)

    def decode(self, latents: Tensor, *, chunk_frames: int | None = None) -> Tensor:
        """Normalised latents [B,C,n+1,h,w] to [B,3,4n+1,h*s,w*s], clamped to [-1, 1]."""
        _check_clip(latents, "latents", self.latent_ch)
        batch, _, frames, height, width = latents.shape
        factor = self.spatial_compression_factor
        pixels = self._empty(batch, 3, self.get_pixel_num_frames(frames), height * factor, width * factor)
        # The decoder's last upsampling makes an activation of twice its base width.
        length = self._chunk_latents(chunk_frames, latents, 2 * self.vae.shape.decoder_width)
        with self._frozen():
            _collect(stream(self._decode_step, latents, length, self._kernels), pixels)
        return pixels.clamp_(-1, 1)

    def _encode_step(self, pixels: Tensor, state: State | None, kernels: Kernels, last: bool) -> Stepped:
        stepped = self.vae.encode_step(pixels.to(self.device, self.compute_dtype), state, kernels, last)
        return stepped._replace(output=(stepped.output[:, : self.latent_ch] - self._mean) / self._std)

    def _decode_step(self, latents: Tensor, state: State | None, kernels: Kernels, last: bool) -> Stepped:
        raw = latents.to(self.device) * self._std + self._mean
        return self.vae.decode_step(raw.to(self.compute_dtype), state, kernels, last)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _chunk_latents(self, chunk_frames: int | None, latents: Tensor, channels: int) -> int:
        if chunk_frames is None:
            positions = latents[:, 0, 0].numel() * (self.spatial_compression_factor // self.vae.shape.patch) ** 2
            latent_frame_bytes = TEMPORAL_FACTOR * positions * channels * self.compute_dtype.itemsize
            return min(max(_CHUNK_BYTES // latent_frame_bytes, 1), _MAX_CHUNK_LATENTS)
        if chunk_frames < 1 or chunk_frames % TEMPORAL_FACTOR:
            raise HalationError(f"chunk_frames must be a positive multiple of {TEMPORAL_FACTOR}, not {chunk_frames}")
        return chunk_frames // TEMPORAL_FACTOR

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """No gradients, and no lower precision than was asked for: neither the caller's autocast nor cuDNN's TF32."""
        convs = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        precision, convs.fp32_precision = convs.fp32_precision, "ieee"
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            convs.fp32_precision = precision


def _check_clip(clip: Tensor, name: str, channels: int) -> None:
    if not isinstance(clip, Tensor):
        raise HalationError(f"{name} must be a torch.Tensor, not {type(clip).__name__}")
    if clip.ndim != 5 or clip.shape[1] != channels or not clip.numel():
        raise HalationError(
            f"{name} must have the shape [batch, {channels}, frames, height, width], not {[*clip.shape]}"
        )
    if not clip.is_floating_point():
        raise HalationError(f"{name} must be floats, not {clip.dtype}; scale 8-bit pixels with x / 127.5 - 1")


def _collect(steps: Iterator[Stepped], whole: Tensor) -> int:
    """Write each chunk into its frames of `whole`, and sum the FLOPs."""
    start = flops = 0
    for stepped in steps:
        stop = start + stepped.output.shape[2]
        whole[:, :, start:stop] = stepped.output
        start, flops = stop, flops + stepped.flops
    return flops
