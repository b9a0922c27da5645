"""FLOPs of an OmniMoT's step under LoRA, where a product is differentiated only for the operands that need it."""

from collections.abc import Sequence
from typing import NamedTuple

from halation.flops.omni_mot import OmniMoTModelDescriptor, Split
from halation.flops.work import Work


class Adapted(NamedTuple):
    """What is trained."""

    rank: int
    layers: frozenset[str]  # the names of the linear layers with adapters
    heads: frozenset[str]  # of vision, time, sound and action


class _Tower(NamedTuple):
    query: str
    key: str
    value: str
    out: str
    mlp: str


_UND = _Tower("to_q", "to_k", "to_v", "to_out", "mlp")
_GEN = _Tower("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "mlp_moe_gen")


class _Tally:
    """Follows a forward pass in its own order. Each bool says whether a tensor needs a gradient."""

    def __init__(self, cfg: OmniMoTModelDescriptor, adapted: Adapted) -> None:
        self._cfg, self._adapted = cfg, adapted
        self.forward = self.backward = 0  # multiplies
        self.until_last_kept = 0  # `forward` when a tensor was last kept for a gradient, which ends a recomputation

    def product(self, multiplies: int, *operands: bool) -> bool:
        if any(operands):
            self.until_last_kept = self.forward
        self.forward += multiplies
        self.backward += multiplies * sum(operands)
        return any(operands)

    def block(self, layer: int, splits: Sequence[Split], und: bool, gen: bool) -> tuple[bool, bool]:
        und_tokens, gen_tokens = sum(split.und for split in splits), sum(split.gen for split in splits)
        updates_text = self._cfg.updates_text(layer)
        text = self._heads(layer, _UND, und_tokens, und, updates_text)
        query, key, value = self._heads(layer, _GEN, gen_tokens, gen, with_query=True)
        und_attended = updates_text and self._attend(sum(split.und**2 for split in splits), *text)
        pairs = sum(split.gen * (split.und + split.gen) for split in splits)
        gen_attended = self._attend(pairs, query, key or text[1], value or text[2])
        und = updates_text and self._update(layer, _UND, und_tokens, und, und_attended)
        return und, self._update(layer, _GEN, gen_tokens, gen, gen_attended)

    def _linear(self, layer: int, name: str, tokens: int, inputs: int, outputs: int, x: bool) -> bool:
        self.product(tokens * inputs * outputs, x)
        if f"blocks.{layer}.{name}" not in self._adapted.layers:
            return x
        self.product(tokens * inputs * self._adapted.rank, x, True)
        return self.product(tokens * self._adapted.rank * outputs, True, True)

    def _heads(self, layer: int, tower: _Tower, tokens: int, x: bool, with_query: bool) -> tuple[bool, bool, bool]:
        cfg = self._cfg

        def project(name: str, heads: int) -> bool:
            return self._linear(layer, f"self_attn.{name}", tokens, cfg.hidden_size, heads * cfg.head_dim, x)

        key = project(tower.key, cfg.num_key_value_heads)
        query = with_query and project(tower.query, cfg.num_attention_heads)
        return query, key, project(tower.value, cfg.num_key_value_heads)

    def _attend(self, pairs: int, query: bool, key: bool, value: bool) -> bool:
        multiplies = pairs * self._cfg.num_attention_heads * self._cfg.head_dim
        return self.product(multiplies, self.product(multiplies, query, key), value)

    def _update(self, layer: int, tower: _Tower, tokens: int, x: bool, attended: bool) -> bool:
        cfg, width, inner = self._cfg, self._cfg.hidden_size, self._cfg.intermediate_size
        queries = cfg.num_attention_heads * cfg.head_dim
        x |= self._linear(layer, f"self_attn.{tower.out}", tokens, queries, width, attended)
        if cfg.is_sparse(layer):
            experts = cfg.num_experts + 3 * cfg.num_experts_per_tok * cfg.moe_intermediate_size
            return self.product(0, self.product(tokens * width * experts, x))  # Summing the experts keeps an index.
        gate, up = (self._linear(layer, f"{tower.mlp}.{part}_proj", tokens, width, inner, x) for part in ("gate", "up"))
        return self._linear(layer, f"{tower.mlp}.down_proj", tokens, inner, width, gate or up)


def compute_adapted_omni_mot_work(
    cfg: OmniMoTModelDescriptor,
    adapted: Adapted,
    splits: Sequence[Split],
    vision_tokens: int,
    action_tokens: int,
    sound_tokens: int,
    recompute_blocks: bool = False,
) -> Work:
    tally, width, repeated = _Tally(cfg, adapted), cfg.hidden_size, 0
    heads = {
        "vision": vision_tokens * cfg.patch_features * width,
        "action": action_tokens * cfg.action_dim * width,
        "sound": sound_tokens * cfg.sound_dim * width,
    }
    timed, trains_time = sum(split.gen > 0 for split in splits), "time" in adapted.heads
    tally.product(
        timed * width**2, tally.product(timed * cfg.frequency_embedding_size * width, trains_time), trains_time
    )
    for name, multiplies in heads.items():
        tally.product(multiplies, name in adapted.heads)
    und, gen = False, bool(adapted.heads)
    for layer in range(cfg.num_hidden_layers):
        start = tally.forward
        und, gen = tally.block(layer, splits, und, gen)
        repeated += max(tally.until_last_kept - start, 0)
    for name, multiplies in heads.items():
        tally.product(multiplies, gen, name in adapted.heads)
    return Work(
        tokens=sum(map(sum, splits)),
        forward_flops=2 * tally.forward,
        backward_flops=2 * tally.backward,
        recomputed_flops=2 * repeated if recompute_blocks else 0,
    )
