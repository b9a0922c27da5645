"""FLOPs of an OmniMoT's training step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
        """Unless text is predicted, the last layer's text tokens are needed only for their keys and values."""
        return self.predict_text_tokens or layer < self.num_hidden_layers - 1


class Split(NamedTuple):
    """The number of a sample's tokens in the understanding tower and in the generation tower."""

    und: int
    gen: int


class Trained(NamedTuple):
    """Which weights take gradients. A product is differentiated only for the operands that need it."""

    und: bool = True
    gen: bool = True
    heads: frozenset[str] = frozenset({"vision", "time", "sound", "action"})
    rank: int = 0  # of the adapters
    adapted: Mapping[int, frozenset[str]] = {}  # the names of the linear layers with adapters, within each block


class _Tower(NamedTuple):
    projection: str  # This and the next two are the names of its layers.
    out: str
    mlp: str
    tokens: int
    is_trained: bool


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
    """Describe a model. The defaults are the 2B preset's, with 30B-A3B's experts; cosmos-framework's differ."""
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
    """Return the forward and backward FLOPs of `B` sequences. Each is one sample, or the pack in `split_lens`.

    A modality's `_gen` flag counts its projections. Checkpointing adds one whole forward pass of the blocks.
    """
    if min(B, text_tokens, vision_tokens, action_tokens, sound_tokens, backwardpass_ratio, *(split_lens or ())) < 0:
        raise HalationError("B, the token counts and backwardpass_ratio must be 0 or more")
    whole = Split(text_tokens, vision_tokens + action_tokens + sound_tokens)
    splits, padding = ([whole], 0) if split_lens is attn_modes is None else _read_splits(split_lens, attn_modes, whole)
    if include_padding:
        splits.append(Split(padding, 0))
    tokens = {"vision": vision_tokens * vision_gen, "action": action_tokens * action_gen}
    work = compute_omni_mot_work(cfg, Trained(not freeze_und), splits, tokens | {"sound": sound_tokens * sound_gen})
    repeated = _Tally(cfg, Trained())
    if use_activation_checkpointing:
        repeated.blocks(splits)
    return int(B) * (work.forward_flops + round(work.backward_flops // 2 * backwardpass_ratio) + 2 * repeated.forward)


def compute_omni_mot_work(
    cfg: OmniMoTModelDescriptor,
    trained: Trained,
    splits: Sequence[Split],
    tokens: Mapping[str, int],
    recompute_blocks: bool = False,
    gen_pairs: int | None = None,
) -> Work:
    """`tokens` are those of vision, action and sound that pass through their projections.

    `gen_pairs` are those of a query and a key in the gen tower, if its tokens do not attend to just their own split.
    """
    tally, width, heads = _Tally(cfg, trained), cfg.hidden_size, trained.heads
    repeated, gen = tally.blocks(splits, gen_pairs)
    timed, time = sum(split.gen > 0 for split in splits), "time" in heads  # Time is embedded once a sample.
    tally.product(timed * width**2, tally.product(timed * cfg.frequency_embedding_size * width, time), time)
    for name, features in {"vision": cfg.patch_features, "action": cfg.action_dim, "sound": cfg.sound_dim}.items():
        tally.product(tokens[name] * features * width, name in heads)
        tally.product(tokens[name] * features * width, gen, name in heads)
    if cfg.predict_text_tokens:
        tally.product(sum(split.und for split in splits) * width * cfg.vocab_size, trained.und, trained.und)
    recomputed = 2 * repeated if recompute_blocks else 0
    return Work(sum(map(sum, splits)), 2 * tally.forward, 2 * tally.backward, recomputed_flops=recomputed)


class _Tally:
    """It follows a forward pass in its own order. Each bool says whether a tensor needs a gradient."""

    def __init__(self, cfg: OmniMoTModelDescriptor, trained: Trained, adapted: frozenset[str] = frozenset()) -> None:
        self._cfg, self._trained, self._adapted = cfg, trained, adapted
        self.forward = self.backward = 0  # multiply-adds
        self.until_last_kept = 0  # PyTorch stops repeating a block at the last tensor that a gradient needs.

    def product(self, multiplies: int, left: bool, right: bool = False) -> bool:
        if left or right:
            self.until_last_kept = self.forward
        self.forward += multiplies
        self.backward += multiplies * (left + right)
        return left or right

    def blocks(self, splits: Sequence[Split], pairs: int | None = None) -> tuple[int, bool]:
        """Return what checkpointing repeats, and the gen tower's output. Blocks that are alike are followed once."""
        cfg, trained, repeated, known = self._cfg, self._trained, 0, dict[Any, Any]()
        towers = trained.und, bool(trained.heads)
        pairs = sum(split.gen * (split.und + split.gen) for split in splits) if pairs is None else pairs
        for layer in range(cfg.num_hidden_layers):
            kind = (trained.adapted.get(layer, frozenset()), cfg.is_sparse(layer), cfg.updates_text(layer), *towers)
            if kind not in known:
                known[kind] = (block := _Tally(cfg, trained, kind[0])), block._block(splits, pairs, *kind[1:])
            block, towers = known[kind]
            self.forward, self.backward = self.forward + block.forward, self.backward + block.backward
            repeated += block.until_last_kept
        return repeated, towers[1]

    def _block(
        self, splits: Sequence[Split], pairs: int, sparse: bool, has_text: bool, und: bool, gen: bool
    ) -> tuple[bool, bool]:
        first = _Tower("to_{}", "to_out", "mlp", sum(split.und for split in splits), self._trained.und)
        second = _Tower("add_{}_proj", "to_add_out", "mlp_moe_gen", sum(s.gen for s in splits), self._trained.gen)
        text, (query, key, value) = self._heads(first, und, has_text), self._heads(second, gen, with_query=True)
        und_attended = has_text and self._attend(sum(split.und**2 for split in splits), *text)
        gen_attended = self._attend(pairs, query, key or text[1], value or text[2])
        und = has_text and self._update(first, sparse, und, und_attended)
        return und, self._update(second, sparse, gen, gen_attended)

    def _linear(self, tower: _Tower, name: str, inputs: int, outputs: int, x: bool) -> bool:
        y = self.product(tower.tokens * inputs * outputs, x, tower.is_trained)
        if name not in self._adapted:
            return y
        self.product(tower.tokens * inputs * self._trained.rank, x, True)
        return self.product(tower.tokens * self._trained.rank * outputs, True, True)

    def _heads(self, tower: _Tower, x: bool, with_query: bool) -> tuple[bool, bool, bool]:
        def project(part: str, heads: int) -> bool:
            name = f"self_attn.{tower.projection.format(part)}"
            return self._linear(tower, name, self._cfg.hidden_size, heads * self._cfg.head_dim, x)

        key = project("k", self._cfg.num_key_value_heads)
        query = with_query and project("q", self._cfg.num_attention_heads)
        return query, key, project("v", self._cfg.num_key_value_heads)

    def _attend(self, pairs: int, query: bool, key: bool, value: bool) -> bool:
        multiplies = pairs * self._cfg.num_attention_heads * self._cfg.head_dim
        return self.product(multiplies, self.product(multiplies, query, key), value)

    def _update(self, tower: _Tower, is_sparse: bool, x: bool, attended: bool) -> bool:
        cfg, width, inner = self._cfg, self._cfg.hidden_size, self._cfg.intermediate_size
        x |= self._linear(tower, f"self_attn.{tower.out}", cfg.num_attention_heads * cfg.head_dim, width, attended)
        if is_sparse:
            experts = tower.tokens * width * (cfg.num_experts + 3 * cfg.num_experts_per_tok * cfg.moe_intermediate_size)
            return self.product(0, self.product(experts, x, tower.is_trained))  # Summing the experts keeps an index.
        gate, up = (self._linear(tower, f"{tower.mlp}.{part}_proj", width, inner, x) for part in ("gate", "up"))
        return self._linear(tower, f"{tower.mlp}.down_proj", inner, width, gate or up)


def _read_splits(lengths: Sequence[int] | None, modes: Sequence[str] | None, whole: Split) -> tuple[list[Split], int]:
    """Return the samples of a pack, and the number of its padding tokens."""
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
