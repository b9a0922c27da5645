"""Decode a clip whose latents arrive a few frames at a time."""

import torch
from torch import Tensor

from halation.geometry import TEMPORAL_FACTOR, Size
from halation.tokenizer.stream import State, chunk_lengths
from halation.tokenizer.tokenizer import WanTokenizer, check_clip


class BlockDecoder:
    """It carries the convolutions' state from call to call, so the pixels are those of one whole decode."""

    def __init__(self, tokenizer: WanTokenizer) -> None:
        self._tokenizer = tokenizer
        self._state: State | None = None

    def decode(self, latents: Tensor) -> Tensor:
        """Turn the next n latent frames into 4n frames, or into 4n - 3 if they are the first."""
        tokenizer, pixels = self._tokenizer, []
        check_clip(latents, "latents", tokenizer.latent_ch)
        size = Size(*(latents.shape[axis] * tokenizer.spatial_compression_factor for axis in (4, 3)))
        sizes = tokenizer.choose_sizes(size, latents.shape[2] * TEMPORAL_FACTOR + 1, decoding=True)
        longest = sizes.chunk_frames // TEMPORAL_FACTOR
        lengths = chunk_lengths(latents.shape[2], longest) if self._state is None else longest
        with tokenizer.running(size, sizes) as plan:
            for chunk in latents.split(lengths, dim=2):
                output, self._state, _ = tokenizer.decode_step(chunk, self._state, plan)
                pixels.append(output)
        return torch.cat(pixels, dim=2).to(tokenizer.dtype).clamp_(-1, 1)
