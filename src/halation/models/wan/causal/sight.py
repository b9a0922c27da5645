"""Block-causal attention without a mask: each block's queries attend to just the keys that they see."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from halation.models.causal.config import CausalConfig
from halation.models.wan.block import attend
from halation.models.wan.causal.positions import turns_at

Heads = Sequence[Tensor]  # keys and values, each [B, tokens, heads, features]
Cuts = Sequence[tuple[int, ...]]  # the first frames of later shots, for each sample or once for all


class _Seen(NamedTuple):
    runs: list[slice]  # of the past's tokens
    turns: Tensor | None  # [1, frames, 1, pairs, 2], which move the frames up to the block under `relative_rope`


class Sight:
    """Who sees whom, for the blocks of one copy of a clip. It is worked out once, for all layers."""

    def __init__(
        self, causal: CausalConfig, frames: range, cuts: Cuts, frame_tokens: int, features: int, device: torch.device
    ) -> None:
        """Frames that do not begin at 0 follow a cache, which holds the last block and all that it saw."""
        self._causal, self._frames, self._frame_tokens = causal, frames, frame_tokens
        self._features, self._device = features, device
        kinds = cuts if causal.shot_sink and len(set(cuts)) > 1 else cuts[:1]
        self._by_sample = [[self._seen(start, each) for start in frames[:: causal.frames_per_block]] for each in kinds]

    def attend(self, query: Tensor, own: Heads, past: Heads) -> Tensor:
        """`past` is `own` itself, if that is where the earlier blocks are."""
        samples = []
        for blocks, queries, (mine, earlier) in zip(
            self._by_sample, self._samples(query), self._sources(own, past), strict=True
        ):
            mixed, parts = [], [x.chunk(len(blocks), 1) for x in (queries, *mine)]
            for place, (seen, block, *heads) in enumerate(zip(blocks, *parts, strict=True)):
                stop = (place + 1) * block.shape[1]
                if own is past and seen.runs == [slice(0, stop - block.shape[1])]:  # A view costs no memory.
                    key, value = (x[:, :stop] for x in mine)
                else:
                    key, value = _joined(seen, heads, earlier)
                mixed.append(attend(block, key if seen.turns is None else _turned(key, seen.turns), value))
            samples.append(_cat(mixed, 1))
        return _cat(samples, 0)

    def window(self, own: Heads, past: Heads) -> list[Tensor]:
        """Return the keys and values that a lone block sees, its own among them."""
        pairs = zip(self._by_sample, self._sources(own, past), strict=True)
        return [_cat(each, 0) for each in zip(*(_joined(seen, *heads) for (seen,), heads in pairs), strict=True)]

    def _samples(self, x: Tensor) -> Sequence[Tensor]:
        return x.split(1) if len(self._by_sample) > 1 else [x]

    def _sources(self, own: Heads, past: Heads) -> list[tuple[Heads, Heads]]:
        split = [self._samples(x) for x in (*own, *past)]
        return [(heads[:2], heads[2:]) for heads in zip(*split, strict=True)]

    def _seen(self, start: int, cuts: tuple[int, ...]) -> _Seen:
        causal, block, frames = self._causal, self._causal.frames_per_block, self._causal.seen(start, cuts)
        places, runs = frames, []
        if self._frames.start:
            held = [*causal.seen(start - block, cuts), *range(start - block, start)]
            places = [*map({frame: place for place, frame in enumerate(held)}.__getitem__, frames)]
        for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
            first, *rest = (place for _, place in run)
            runs.append(slice(first * self._frame_tokens, (first + len(rest) + 1) * self._frame_tokens))
        gaps = [start - len(frames) + place - frame for place, frame in enumerate(frames)]
        moves = causal.relative_rope and any(gaps)
        return _Seen(runs, turns_at([gaps + [0] * block], (1, 1), self._features, self._device) if moves else None)


def _joined(seen: _Seen, own: Heads, past: Heads) -> list[Tensor]:
    return [_cat([*(past[place][:, run] for run in seen.runs), x], 1) for place, x in enumerate(own)]


def _cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _turned(key: Tensor, turns: Tensor) -> Tensor:
    pairs = key.float().unflatten(1, (turns.shape[1], -1)).unflatten(4, (-1, 2)).contiguous()
    turned = torch.view_as_complex(pairs) * torch.view_as_complex(turns)[:, :, None]
    return torch.view_as_real(turned).view(key.shape).to(key.dtype)
