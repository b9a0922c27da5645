"""FLOPs of an OmniMoT's training step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halation.errors import HalationError
from halation.flops.work import Work


@dataclass(frozen=True)
class OmniMoTModelDescriptor:
    """The sizes that fix the FLOPs. `get_omni_mot_model_descriptor` makes one."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    use_moe: bool = False
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()
    latent_patch_size: int = 2
    latent_channel_size: int = 48
    action_dim: int = 32
    sound_dim: int = 64
    frequency_embedding_size: int = 256
    predict_text_tokens: bool = False

    @property
    def patch_features(self) -> int:
        return self.latent_channel_size * self.latent_patch_size**2

    def is_sparse(self, layer: int) -> bool:
        has_experts = self.use_moe and self.num_experts > 0
        return has_experts and layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0

    def updates_text(self, layer: int) -> bool:
        """Unless text is predicted, nothing reads the last layer's text but for its keys and values."""
        return self.predict_text_tokens or layer < self.num_hidden_layers - 1


class Split(NamedTuple):
    """A sample's tokens in each tower."""

    und: int
    gen: int


def get_omni_mot_model_descriptor(
    hidden_size: int = 2048,
    num_hidden_layers: int = 28,
    num_attention_heads: int = 16,
    num_key_value_heads: int = 8,
    head_dim: int | None = None,
    intermediate_size: int = 6144,
    vocab_size: int = 151936,
    use_moe: bool = False,
    num_experts: int = 128,
    num_experts_per_tok: int = 8,
    moe_intermediate_size: int = 768,
    decoder_sparse_step: int = 1,
    mlp_only_layers: Sequence[int] | None = None,
    latent_patch_size: int = 2,
    latent_channel_size: int = 48,
    action_dim: int = 32,
    sound_dim: int = 64,
    frequency_embedding_size: int = 256,
    predict_text_tokens: bool = False,
) -> OmniMoTModelDescriptor:
    """The defaults are the 2B preset's, and with `use_moe` the experts of 30B-A3B."""
    head_dim = head_dim or hidden_size // num_attention_heads
    mlp_only_layers = tuple(mlp_only_layers or ())
    return OmniMoTModelDescriptor(**locals())


def compute_omni_mot_flops_per_batch(
    cfg: OmniMoTModelDescriptor,
    B: int,
    text_tokens: int,
    vision_tokens: int = 0,
    action_tokens: int = 0,
    sound_tokens: int = 0,
    freeze_und: bool = False,
    vision_gen: bool = True,
    action_gen: bool = False,
    sound_gen: bool = False,
    backwardpass_ratio: float = 2.0,
    split_lens: Sequence[int] | None = None,
    attn_modes: Sequence[str] | None = None,
    include_padding: bool = False,
    use_activation_checkpointing: bool = False,
) -> int:
    """Forward and backward FLOPs of `B` sequences, each one sample or the pack that `split_lens` describes.

    A modality's `_gen` flag counts its projections. Checkpointing adds one whole forward pass of the blocks.
    """
    if min(B, text_tokens, vision_tokens, action_tokens, sound_tokens, backwardpass_ratio, *(split_lens or ())) < 0:
        raise HalationError("B, the token counts and backwardpass_ratio must be 0 or more")
    whole = Split(text_tokens, vision_tokens + action_tokens + sound_tokens)
    splits, padding = ([whole], 0) if split_lens is attn_modes is None else _read_splits(split_lens, attn_modes, whole)
    if include_padding:
        splits.append(Split(padding, 0))
    projected = (vision_tokens * vision_gen, action_tokens * action_gen, sound_tokens * sound_gen)
    work = compute_omni_mot_work(cfg, splits, *projected, freeze_und=freeze_und)
    repeated = 2 * sum(_block_multiplies(cfg, splits)) if use_activation_checkpointing else 0
    return int(B) * (work.forward_flops + round(work.backward_flops // 2 * backwardpass_ratio) + repeated)


def compute_omni_mot_work(
    cfg: OmniMoTModelDescriptor,
    splits: Sequence[Split],
    vision_tokens: int,
    action_tokens: int,
    sound_tokens: int,
    freeze_und: bool = False,
    recompute_blocks: bool = False,
) -> Work:
    width = cfg.hidden_size
    und_tokens, gen_tokens = sum(split.und for split in splits), sum(split.gen for split in splits)
    timed = sum(split.gen > 0 for split in splits)  # Time is embedded once a sample.
    und_blocks, gen_blocks = _block_multiplies(cfg, splits)
    heads = width * (vision_tokens * cfg.patch_features + action_tokens * cfg.action_dim + sound_tokens * cfg.sound_dim)
    embeddings = heads + timed * cfg.frequency_embedding_size * width
    gen = embeddings + timed * width**2 + gen_blocks + heads
    und = und_blocks + (und_tokens * width * cfg.vocab_size if cfg.predict_text_tokens else 0)
    # PyTorch stops repeating a dense block before its last product, whose result no gradient needs.
    dense_layers = sum(not cfg.is_sparse(layer) for layer in range(cfg.num_hidden_layers))
    repeated = und_blocks + gen_blocks - dense_layers * gen_tokens * cfg.intermediate_size * width
    return Work(
        tokens=und_tokens + gen_tokens,
        forward_flops=2 * (und + gen),
        backward_flops=2 * (2 * (gen if freeze_und else und + gen) - embeddings),  # The inputs need no gradient.
        recomputed_flops=2 * repeated if recompute_blocks else 0,
    )


def _block_multiplies(cfg: OmniMoTModelDescriptor, splits: Sequence[Split]) -> tuple[int, int]:
    """One forward pass through all blocks: the und tower's, and the gen tower's."""
    width, query_width = cfg.hidden_size, cfg.num_attention_heads * cfg.head_dim
    keys_and_values = 2 * width * cfg.num_key_value_heads * cfg.head_dim
    experts = width * (cfg.num_experts + 3 * cfg.num_experts_per_tok * cfg.moe_intermediate_size)
    und_tokens, gen_tokens = sum(split.und for split in splits), sum(split.gen for split in splits)
    und_attention = 2 * query_width * sum(split.und**2 for split in splits)
    gen_attention = 2 * query_width * sum(split.gen * (split.und + split.gen) for split in splits)
    und = gen = 0
    for layer in range(cfg.num_hidden_layers):
        update = 2 * width * query_width + (experts if cfg.is_sparse(layer) else 3 * width * cfg.intermediate_size)
        und += und_tokens * keys_and_values + (und_tokens * update + und_attention if cfg.updates_text(layer) else 0)
        gen += gen_tokens * (keys_and_values + update) + gen_attention
    return und, gen


def _read_splits(lengths: Sequence[int] | None, modes: Sequence[str] | None, whole: Split) -> tuple[list[Split], int]:
    """The samples of a pack, and its padding."""
    lengths, modes = list(lengths or ()), list(modes or ())
    if modes != [("causal", "full")[index % 2] for index in range(len(lengths))]:
        raise HalationError(
            f"attn_modes must be causal, full, causal, ... with one for each of split_lens {lengths}, not {modes}"
        )
    padding = lengths.pop() if len(lengths) % 2 else 0
    found = Split(sum(lengths[::2]), sum(lengths[1::2]))
    if found != whole:
        raise HalationError(
            f"split_lens holds {found.und} text tokens and {found.gen} others, "
            f"but the token counts give {whole.und} and {whole.gen}"
        )
    return list(map(Split, lengths[::2], lengths[1::2])), padding
