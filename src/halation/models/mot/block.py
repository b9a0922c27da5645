"""One layer of both towers. They share nothing but attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halation.models.mot.architecture import Architecture
from halation.models.mot.attention import Heads, PackLayout, TextKeys, attend, joint_keys
from halation.models.mot.mlp import MLP, MixtureOfExperts
from halation.models.mot.passes import BlockPasses, compile_passes


class Stream(NamedTuple):
    """This rank's tokens, on their way up one tower."""

    x: Tensor  # float32 [N, width]
    cos: Tensor  # [N, 1, head_dim]
    sin: Tensor
    samples: Tensor  # [N]


class BlockOutput(NamedTuple):
    und: Tensor | None  # None if the text was not updated
    gen: Tensor
    und_usage: Tensor | None  # the routing summed over each sample, [B, 2, experts]; None in a dense layer
    gen_usage: Tensor | None
    text_keys: TextKeys | None  # None in training, where they would only hold memory


class Tower(NamedTuple):
    attention_norm: nn.RMSNorm
    query: nn.Module
    key: nn.Module
    value: nn.Module
    query_norm: nn.RMSNorm | None
    key_norm: nn.RMSNorm | None
    out: nn.Module
    mlp_norm: nn.RMSNorm
    mlp: nn.Module


class Projections(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        width, size, eps = shape.hidden_size, shape.head_dim, shape.rms_norm_eps
        queries, keys = shape.num_attention_heads * size, shape.num_key_value_heads * size
        self.to_q, self.add_q_proj = (nn.Linear(width, queries, bias=False) for _ in range(2))
        self.to_k, self.add_k_proj = (nn.Linear(width, keys, bias=False) for _ in range(2))
        self.to_v, self.add_v_proj = (nn.Linear(width, keys, bias=False) for _ in range(2))
        self.to_out, self.to_add_out = (nn.Linear(queries, width, bias=False) for _ in range(2))
        self.norm_q, self.norm_k = (nn.RMSNorm(size, eps) if shape.qk_norm_for_text else None for _ in range(2))
        self.norm_added_q, self.norm_added_k = (nn.RMSNorm(size, eps) for _ in range(2))


class MoTBlock(nn.Module):
    """Its parts have diffusers' names, in which `add` and `moe_gen` mark the gen tower."""

    def __init__(self, shape: Architecture, layer: int) -> None:
        super().__init__()
        width, self.eps, self.head_dim = shape.hidden_size, shape.rms_norm_eps, shape.head_dim
        self.updates_text, self.passes = shape.updates_text(layer), BlockPasses()
        self.input_layernorm, self.input_layernorm_moe_gen = (nn.RMSNorm(width, self.eps) for _ in range(2))
        self.self_attn = Projections(shape)
        self.post_attention_layernorm = nn.RMSNorm(width, self.eps)
        self.post_attention_layernorm_moe_gen = nn.RMSNorm(width, self.eps)
        self.mlp, self.mlp_moe_gen = (
            MixtureOfExperts(shape) if shape.is_sparse(layer) else MLP(shape) for _ in range(2)
        )

    @property
    def und(self) -> Tower:
        a = self.self_attn
        attention = (a.to_q, a.to_k, a.to_v, a.norm_q, a.norm_k, a.to_out)
        return Tower(self.input_layernorm, *attention, self.post_attention_layernorm, self.mlp)

    @property
    def gen(self) -> Tower:
        a = self.self_attn
        attention = (a.add_q_proj, a.add_k_proj, a.add_v_proj, a.norm_added_q, a.norm_added_k, a.to_add_out)
        return Tower(self.input_layernorm_moe_gen, *attention, self.post_attention_layernorm_moe_gen, self.mlp_moe_gen)

    def compile(self, **options: Any) -> None:
        """Compile the passes, for any number of tokens.

        Attention would break the graph of a whole block, and one with a break is left uncompiled under checkpointing.
        """
        self.passes = compile_passes(**options)

    def forward(self, und: Stream | None, gen: Stream, layout: PackLayout, text_keys: TextKeys | None) -> BlockOutput:
        """The text comes either as `und`, or as the `text_keys` of an earlier call."""
        if und is None:
            assert text_keys is not None
            text = Heads(*text_keys)
        else:
            text = self._heads(self.und, und, self.updates_text)
        own = self._heads(self.gen, gen, with_query=True)
        und_attended, gen_attended = attend(text, own, layout)
        kept = None
        if not torch.is_grad_enabled():
            kept = joint_keys(text, own, layout) if layout.keeps_gen else (text.key, text.value)
        del own  # The MLP needs its memory.
        und_x = und_usage = None
        if und is not None and und_attended is not None:
            und_x, und_usage = self._update(self.und, und, und_attended, layout)
        gen_x, gen_usage = self._update(self.gen, gen, gen_attended, layout)
        return BlockOutput(und_x, gen_x, und_usage, gen_usage, kept)

    def _heads(self, tower: Tower, stream: Stream, with_query: bool) -> Heads:
        def placed(x: Tensor, norm: nn.RMSNorm | None) -> Tensor:
            return self.passes.rotate(x, stream.cos, stream.sin, None if norm is None else norm.weight, self.eps)

        x = self._normalise(stream.x, tower.attention_norm)
        key = placed(tower.key(x), tower.key_norm)
        query = placed(tower.query(x), tower.query_norm) if with_query else None
        return Heads(key, tower.value(x).view(key.shape), query)

    def _update(
        self, tower: Tower, stream: Stream, attended: Tensor, layout: PackLayout
    ) -> tuple[Tensor, Tensor | None]:
        x = stream.x + tower.out(attended)
        change, routing = tower.mlp(self._normalise(x, tower.mlp_norm), self.passes)
        if routing is not None:
            usage = routing.new_zeros(len(layout.und_lengths), *routing.shape[1:])
            routing = usage.index_add(0, stream.samples, routing)
        return x + change, routing

    def _normalise(self, x: Tensor, norm: nn.RMSNorm) -> Tensor:
        """The result is rounded here once, or autocast would round it for each projection."""
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        return self.passes.normalise(x, norm.weight, self.eps, dtype)
