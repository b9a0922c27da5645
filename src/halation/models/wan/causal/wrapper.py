"""diffusers' Wan transformer as a block-causal network, for a loop of one's own."""

from typing import Any

from torch import Tensor, nn

from halation.errors import HalationError
from halation.models.causal.config import CausalConfig
from halation.models.wan.causal.block import CausalBlock
from halation.models.wan.causal.network import CausalCall, KVCache, causal_forward
from halation.models.wan.network import PATCH
from halation.sections import validate


class CausalWan(nn.Module):
    """It computes with the transformer's own weights, and leaves the transformer as it is.

    Latents are [B,C,frames,h,w], `timesteps` are [B,frames] from 0 to 1000, and `text` is [B,L,D]. `image` has the
    CLIP features that some image-to-video models take.
    """

    def __init__(
        self, transformer: Any, frames_per_block: int, window_frames: int | None = None, sink_frames: int = 0
    ) -> None:
        super().__init__()
        if not hasattr(transformer, "condition_embedder") or tuple(transformer.config.patch_size) != (1, PATCH, PATCH):
            raise HalationError(
                f"CausalWan takes a WanTransformer3DModel with patches of 1x2x2, not this {type(transformer).__name__}"
            )
        keys = {"frames_per_block": frames_per_block, "window_frames": window_frames, "sink_frames": sink_frames}
        self.transformer, self.causal = transformer, validate(CausalConfig, keys, ("CausalWan",))

    def teacher_forced(
        self, noisy: Tensor, clean: Tensor, timesteps: Tensor, text: Tensor, image: Tensor | None = None
    ) -> Tensor:
        """Return the velocity of every noisy block, given the clean ones before it. `text` may be [B,blocks,L,D]."""
        self._check(noisy, timesteps, text)
        frames, block = noisy.shape[2], self.causal.frames_per_block
        if frames % block:
            raise HalationError(f"{frames} latent frames do not fill blocks of {block} (frames_per_block)")
        if clean.shape != noisy.shape:
            raise HalationError(f"clean must have the shape of noisy, {[*noisy.shape]}, not {[*clean.shape]}")
        if text.ndim == 4 and text.shape[1] != frames // block:
            raise HalationError(f"text has {text.shape[1]} prompts for each clip, which has {frames // block} blocks")
        switches = range(0, frames, block) if text.ndim == 4 else (0,)
        return self(noisy, timesteps, text, image, CausalCall(self.causal, clean, switches=switches))

    def new_cache(self) -> KVCache:
        return KVCache()

    def step(
        self,
        block: Tensor,
        timesteps: Tensor,
        text: Tensor,
        cache: KVCache,
        keep: bool = False,
        image: Tensor | None = None,
    ) -> Tensor:
        """Return the velocity of the block that follows the cache. With `keep`, the block joins it."""
        self._check(block, timesteps, text)
        if block.shape[2] != self.causal.frames_per_block or text.ndim != 3:
            raise HalationError(
                f"a step takes one block of {self.causal.frames_per_block} latent frames (frames_per_block) and one "
                f"prompt, not latents of {[*block.shape]} and text of {[*text.shape]}"
            )
        return self(block, timesteps, text, image, CausalCall(self.causal, cache=cache, keeps=keep))

    def forward(
        self, latents: Tensor, timesteps: Tensor, text: Tensor, image: Tensor | None, call: CausalCall
    ) -> Tensor:
        transformer = self.transformer
        # The blocks are made anew around the layers, since adapters may have come or gone since the last call.
        blocks = [CausalBlock(layers, None) for layers in transformer.blocks]
        for block in blocks:
            block.mode = "full" if transformer.gradient_checkpointing else "none"
        return causal_forward(transformer, latents, timesteps, text, image, call=call, blocks=blocks).sample

    def _check(self, latents: Tensor, timesteps: Tensor, text: Tensor) -> None:
        sizes, shape = self.transformer.config, [*latents.shape]
        if len(shape) != 5 or shape[1] != sizes.in_channels or shape[3] % PATCH or shape[4] % PATCH or 0 in shape:
            raise HalationError(f"latents must be [B, {sizes.in_channels}, frames, h, w] with even sides, not {shape}")
        if timesteps.shape not in ((shape[0], shape[2]), (shape[0],)):
            raise HalationError(f"timesteps must be [B, frames], here {shape[:3:2]}, not {[*timesteps.shape]}")
        if text.ndim not in (3, 4) or (len(text), text.shape[-1]) != (shape[0], sizes.text_dim):
            raise HalationError(f"text must be [{shape[0]}, tokens, {sizes.text_dim}], not {[*text.shape]}")
