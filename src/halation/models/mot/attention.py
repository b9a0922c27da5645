"""Attention over a pack, with no mask: text attends causally to its own, and the rest to all of its own sample."""

import inspect
import math
import operator
from collections.abc import Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from halation.devices import computes_in
from halation.models.mot.tiled_attention import TiledAttention, gains_from_tiles
from halation.parallel.sequence import SequenceGroup
from halation.transfers import to_device

TextKeys = tuple[Tensor, Tensor]  # one layer's keys and values of the text
# torch 2.11 lacks this argument.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Heads(NamedTuple):
    """Each tensor is [tokens, heads, head_dim]."""

    key: Tensor
    value: Tensor
    query: Tensor | None = None  # None for tokens that are only attended to


class Spans:
    """The lengths of the samples in a sequence."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.bounds = to_device([0, *accumulate(lengths)], device, torch.int32)


class Routes(NamedTuple):
    """Whom the gen tokens attend to, where that is not simply all of their own sample."""

    queries: Spans  # The observations come first and then the rest, so that spans of one length lie together.
    keys: Spans
    query_order: Tensor  # rows of the gen tower
    key_order: Tensor  # rows of the und tower followed by the gen tower
    result_order: Tensor  # undoes `query_order`


class PackLayout:
    """How a whole pack divides into samples, and among ranks.

    Each sample reads the text of the sample that `texts` names. Its first `observed` gen tokens do not see the others.
    """

    def __init__(
        self,
        und_lengths: list[int],
        gen_lengths: list[int],
        sequence: SequenceGroup,
        device: torch.device,
        texts: Sequence[int] = (),
        observed: Sequence[int] = (),
    ) -> None:
        self.und_lengths, self.gen_lengths, self.sequence = und_lengths, gen_lengths, sequence
        self.und, self.gen = Spans(list(filter(None, und_lengths)), device), Spans(gen_lengths, device)
        self.joint = Spans([und + gen for und, gen in zip(und_lengths, gen_lengths, strict=True)], device)
        self.keeps_gen = False  # whether the gen tokens' keys are kept with the text's, for tokens that come later
        is_plain = all(und_lengths) and not any(observed)
        self.routes = None if is_plain else self._route(texts, observed, device)

    @property
    def gen_pairs(self) -> int:
        """The pairs of a query and a key in the gen tower's attention."""
        queries, keys = self.routes[:2] if self.routes else (self.gen, self.joint)
        return sum(map(operator.mul, queries.lengths, keys.lengths))

    def _route(self, texts: Sequence[int], observed: Sequence[int], device: torch.device) -> Routes:
        total = sum(self.und_lengths)
        und, gen = (
            np.split(np.arange(sum(each)), np.cumsum(each)[:-1]) for each in (self.und_lengths, self.gen_lengths)
        )
        samples = [(und[text], rows, seen) for text, rows, seen in zip(texts, gen, observed, strict=True)]
        spans = [(rows[:seen], np.append(text, total + rows[:seen])) for text, rows, seen in samples if seen]
        spans += [(rows[seen:], np.append(text, total + rows)) for text, rows, seen in samples]
        queries, keys = (Spans([len(span[side]) for span in spans], device) for side in (0, 1))
        query_order, key_order = map(np.concatenate, zip(*spans, strict=True))
        return Routes(queries, keys, *(to_device(x, device) for x in (query_order, key_order, query_order.argsort())))


@torch.compiler.disable  # Its loops follow the pack, which changes at every step.
def attend(und: Heads, gen: Heads, layout: PackLayout) -> tuple[Tensor | None, Tensor]:
    """Return each tower's result for this rank's tokens, [tokens, heads * head_dim]."""
    sequence = layout.sequence
    # The towers travel apart, so that no gradient is sent to a frozen one.
    und, gen = _to_heads(und, sum(layout.und_lengths), sequence), _to_heads(gen, sum(layout.gen_lengths), sequence)

    def run(heads: Heads, queries: Spans, keys: Spans, causal: bool, order: Tensor | None = None) -> Tensor:
        is_flash = heads.key.is_cuda and heads.key.dtype == torch.bfloat16
        kernel = in_one_call if is_flash and computes_in(torch.bfloat16, heads.key.device) else sample_by_sample
        result = kernel(heads, queries, keys, causal)
        return sequence.to_tokens(result if order is None else result.index_select(0, order)).flatten(1)

    text = None if und.query is None else run(und, layout.und, layout.und, causal=True)
    if (routes := layout.routes) is None:
        return text, run(Heads(*joint_keys(und, gen, layout), gen.query), layout.gen, layout.joint, causal=False)
    assert gen.query is not None
    key, value = (torch.cat(both).index_select(0, routes.key_order) for both in zip(und[:2], gen[:2], strict=True))
    heads = Heads(key, value, gen.query.index_select(0, routes.query_order))
    return text, run(heads, routes.queries, routes.keys, False, routes.result_order)


def joint_keys(und: Heads, gen: Heads, layout: PackLayout) -> TextKeys:
    """Return the keys and the values of both towers, a sample after another."""
    return _by_sample(und.key, gen.key, layout), _by_sample(und.value, gen.value, layout)


def in_one_call(heads: Heads, queries: Spans, keys: Spans, causal: bool) -> Tensor:
    heads = heads if _GROUPED else _ungrouped(heads)
    assert heads.query is not None
    spans = (queries.bounds, keys.bounds, max(queries.lengths), max(keys.lengths))
    window = (-1, 0 if causal else -1)
    result = varlen_attn(heads.query, heads.key, heads.value, *spans, window_size=window, **_GROUPED)
    assert isinstance(result, Tensor)
    return result


def sample_by_sample(heads: Heads, queries: Spans, keys: Spans, causal: bool) -> Tensor:
    # With grouped heads a GPU has only the math kernel for float32, which holds all the scores at once.
    heads = heads if heads.key.is_cpu else _ungrouped(heads)
    assert heads.query is not None
    # The CPU's bfloat16 kernel is slower than its float32 one.
    dtype = torch.float32 if heads.key.is_cpu else heads.key.dtype
    runs = [(len(list(alike)), *pair) for pair, alike in groupby(zip(queries.lengths, keys.lengths, strict=True))]

    def batches(x: Tensor, side: int) -> list[Tensor]:
        """Neighbours of the same lengths share a call, as [samples, heads, tokens, head_dim]."""
        pieces = zip(x.to(dtype).split([run[0] * run[side] for run in runs]), runs, strict=True)
        return [piece.unflatten(0, (run[0], run[side])).transpose(1, 2) for piece, run in pieces]

    calls = zip(batches(heads.query, 1), batches(heads.key, 2), batches(heads.value, 2), strict=True)
    with torch.autocast(heads.key.device.type, enabled=False):
        results = [_one_batch(*call, causal=causal).transpose(1, 2).flatten(0, 1) for call in calls]
    return torch.cat(results).to(heads.key.dtype)


def _one_batch(query: Tensor, key: Tensor, value: Tensor, *, causal: bool) -> Tensor:
    if not causal and gains_from_tiles(key):
        return TiledAttention.apply(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)


def _ungrouped(heads: Heads) -> Heads:
    """Repeat the key and value heads until each query head has its own."""
    assert heads.query is not None
    if (repeats := heads.query.shape[1] // heads.key.shape[1]) == 1:
        return heads
    key, value = (x.repeat_interleave(repeats, dim=1) for x in (heads.key, heads.value))
    return Heads(key, value, heads.query)


def _by_sample(und: Tensor, gen: Tensor, layout: PackLayout) -> Tensor:
    pairs = zip(und.split(layout.und_lengths), gen.split(layout.gen_lengths), strict=True)
    return torch.cat(list(chain.from_iterable(pairs)))


def _to_heads(heads: Heads, total: int, sequence: SequenceGroup) -> Heads:
    """Exchange queries, keys and values at once. Key-value heads are repeated until the ranks divide them."""
    if sequence.size == 1:
        return heads
    repeats = math.lcm(heads.key.shape[1], sequence.size) // heads.key.shape[1]
    parts = [x.repeat_interleave(repeats, dim=1) for x in (heads.key, heads.value)]
    parts += [] if heads.query is None else [heads.query]
    counts = [x.shape[1] // sequence.size for x in parts]
    by_rank = [x.unflatten(1, (sequence.size, count)) for x, count in zip(parts, counts, strict=True)]
    return Heads(*sequence.to_heads(torch.cat(by_rank, dim=2).flatten(1, 2), total).split(counts, dim=1))
