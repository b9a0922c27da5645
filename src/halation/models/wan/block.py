"""Wan's block, on the layers of diffusers' own and under their names.

All the work before self-attention, and all the work after it, treats each token by itself. Both can run in chunks.
Under sequence parallelism only self-attention needs an exchange, because every rank has the whole text.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halation.models.checkpointing import SelfCheckpointing, checkpointed
from halation.models.chunks import in_chunks
from halation.models.wan.passes import WanPasses, normalise
from halation.models.wan.projection import add_projection, gelu, project
from halation.parallel.sequence import SequenceGroup

See = Callable[[Tensor, Sequence[Tensor]], Tensor]  # attends from the queries to the keys and values of the context


class KeptKeys:
    """The blocks' keys and values of a text and its pictures, which are the same in all steps of a sample."""

    def __init__(self) -> None:
        self.by_block: dict[int, list[Tensor]] = {}


class BlockInputs(NamedTuple):
    """What all blocks of a call share."""

    time: Tensor  # [B, groups, 6, width], for one group of all tokens, or for each frame
    groups: Tensor  # [1, own tokens], which gives the group of each
    turns: Tensor  # [1, own tokens, 1, pairs of a head, 2], the cosines and sines of the positions
    text: Tensor  # [B, keys, width]
    log_weights: Tensor | None  # [1, 1, 1, keys], where a key stands for several
    pictures: Tensor | None  # [B, tokens, width]
    sequence: SequenceGroup
    total: int  # the tokens of all ranks
    kept: KeptKeys | None


class WanBlock(SelfCheckpointing):
    attn1: Any
    attn2: Any
    ffn: Any
    norm1: Any
    norm2: Any

    def __init__(self, layers: Any, chunk_tokens: int | None) -> None:
        super().__init__()
        self.scale_shift_table = layers.scale_shift_table
        for name, layer in layers.named_children():
            self.add_module(name, layer)
        self.chunk_tokens, self.eps, self.passes = chunk_tokens, layers.norm1.eps, WanPasses()

    def compile(self, **options: Any) -> None:
        self.passes = WanPasses().compiled(**options)

    def forward(self, x: Tensor, shared: BlockInputs) -> Tensor:
        """x is [B, own tokens, width]. A subclass may give both halves other types."""
        mode = self.mode if torch.is_grad_enabled() else "none"
        if mode != "attention":
            return checkpointed(self._whole, mode, sums_in_place=True)(x, shared)
        # The halves run again one at a time, and the second keeps nothing of the attention to the text.
        mixed = checkpointed(self._first_half, "attention")(x, shared)
        return checkpointed(self._second_half, "full")(x, mixed, shared)

    def _whole(self, x: Tensor, shared: BlockInputs) -> Tensor:
        return self._second_half(x, self._first_half(x, shared), shared)

    def _first_half(self, x: Tensor, shared: BlockInputs) -> Tensor:
        return self._merged(attend(*self._heads(self._before_attention, x, shared)), shared)

    def _heads(self, work: Callable[..., list[Tensor]], x: Tensor, shared: BlockInputs) -> list[Tensor]:
        """Return what `work` projects, each as [B, all tokens, own heads, features]."""
        heads = [each.unflatten(2, (self.attn1.heads, -1)) for each in self._by_token(work, shared, x, shared.turns)]
        if not (sequence := shared.sequence).group:
            return heads
        # The exchange takes [tokens, heads, B, features].
        return [sequence.to_heads(each.permute(1, 2, 0, 3), shared.total).permute(2, 0, 1, 3) for each in heads]

    def _merged(self, mixed: Tensor, shared: BlockInputs) -> Tensor:
        """Undo `_heads`."""
        if not shared.sequence.group:
            return mixed.flatten(2)
        return shared.sequence.to_tokens(mixed.permute(1, 2, 0, 3)).permute(2, 0, 1, 3).flatten(2)

    def _second_half(self, x: Tensor, mixed: Tensor, shared: BlockInputs) -> Tensor:
        kept = shared.kept.by_block if shared.kept else {}
        if id(self) not in kept:
            kept[id(self)] = self._context_heads(shared.text, shared.pictures)
        work = partial(self._after_attention, partial(attend_to_context, shared.log_weights))
        return self._by_token(work, shared, x, mixed, context=kept[id(self)])[0]

    def _by_token(
        self, work: Callable[..., list[Tensor]], shared: BlockInputs, *tokens: Tensor, context: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Call `work` with a function that gives parts of the modulation, and then with `tokens` and `context`."""
        cuts_groups = shared.time.shape[1] > 1 and bool(self.chunk_tokens or shared.sequence.group)
        count = len(tokens)

        def modulated(*given: Tensor) -> list[Tensor]:
            groups, time = given[count : count + 2]

            def modulation(part: int) -> Tensor:
                values = self.scale_shift_table[:, None, part] + time[:, :, part].float()
                return values[:, groups[0]] if cuts_groups else values

            return work(modulation, *given[:count], *given[count + 2 :])

        by_token, others = (*tokens, shared.groups), (shared.time, *context)
        if not self.chunk_tokens:
            return modulated(*by_token, *others)
        return in_chunks(modulated, self, max(self.chunk_tokens // len(tokens[0]), 1), by_token, others)

    def _context_heads(self, text: Tensor, pictures: Tensor | None) -> list[Tensor]:
        """Return the keys and the values of the text, and then those of the pictures if there are any."""
        cross = self.attn2
        found = [normalise(project(cross.to_k, text), cross.norm_k.weight, self.eps), project(cross.to_v, text)]
        if pictures is not None:
            key = normalise(project(cross.add_k_proj, pictures), cross.norm_added_k.weight, self.eps)
            found += [key, project(cross.add_v_proj, pictures)]
        return [each.unflatten(2, (cross.heads, -1)) for each in found]

    def _before_attention(self, modulation: Callable[[int], Tensor], x: Tensor, turns: Tensor) -> list[Tensor]:
        own, passes = self.attn1, self.passes
        x = passes.modulate(x, 1 + modulation(1), modulation(0), self.eps)
        query = passes.rotate(project(own.to_q, x), own.norm_q.weight, self.eps, turns)
        return [query, *self._key_and_value(x, turns)]

    def _key_and_value(self, x: Tensor, turns: Tensor) -> list[Tensor]:
        own = self.attn1
        return [self.passes.rotate(project(own.to_k, x), own.norm_k.weight, self.eps, turns), project(own.to_v, x)]

    def _after_attention(
        self, see: See, modulation: Callable[[int], Tensor], x: Tensor, mixed: Tensor, *keys: Tensor
    ) -> list[Tensor]:
        passes, (widen, _, narrow) = self.passes, self.ffn.net
        x = passes.add_gated(x, project(self.attn1.to_out[0], mixed), modulation(2))
        x = x + self._attend_to_context(x, see, keys)
        inner = gelu(project(widen.proj, passes.modulate(x, 1 + modulation(4), modulation(3), self.eps)))
        # A chunk has gradients only when it runs again, in the backward pass.
        is_read = not (self.chunk_tokens and torch.is_grad_enabled())
        return [add_projection(x, narrow, inner, modulation(5), passes.add_gated, is_read)]

    def _attend_to_context(self, x: Tensor, see: See, keys: Sequence[Tensor]) -> Tensor:
        cross, norm = self.attn2, self.norm2
        if not isinstance(norm, nn.Identity):
            x = self.passes.modulate(x, norm.weight.float()[None, None], norm.bias.float()[None, None], self.eps)
        query = self.passes.normalise(project(cross.to_q, x), cross.norm_q.weight, self.eps)
        return project(cross.to_out[0], see(query.unflatten(2, (cross.heads, -1)), keys).flatten(2))


def attend_to_context(log_weights: Tensor | None, query: Tensor, keys: Sequence[Tensor]) -> Tensor:
    seen = attend(query, keys[0], keys[1], log_weights)
    return seen + attend(query, *keys[2:]) if keys[2:] else seen


def attend(query: Tensor, key: Tensor, value: Tensor, log_weights: Tensor | None = None) -> Tensor:
    """The first three are [B, tokens, heads, features]."""
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, log_weights).transpose(1, 2)
