"""Wan's block for one or two copies of a clip, under block-causal attention."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halation.models.wan.block import BlockInputs, WanBlock, attend_to_context
from halation.models.wan.causal.sight import Heads, Sight

_MOST_GRAPHS = 64


class Copy(NamedTuple):
    """The clean or the noisy copy of a clip. Each is shared out evenly, so that every rank has its part of the loss."""

    inputs: BlockInputs  # Its text is that of all prompts, end to end.
    prompted: tuple[int, ...]  # how many of the rank's tokens each prompt has
    sight: Sight
    is_read: bool  # If not, only its keys and values matter after this layer.


class Copies(NamedTuple):
    copies: Sequence[Copy]  # Without a cache, the first is the past of all.
    past: Heads | None  # from a cache, for the rank's own heads
    keeps: bool


class Passed(NamedTuple):
    tokens: tuple[Tensor, ...]  # [B, own tokens, width], for each copy that is read
    window: tuple[Tensor, ...]  # the keys and values for the cache, if they are kept


class CausalBlock(WanBlock):
    """It changes no cache, so a checkpoint that runs it again after a rollout finds the same keys."""

    def compile(self, **options: Any) -> None:
        """A distillation has clips and blocks, with gradients and without, and each needs graphs of its own."""
        torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MOST_GRAPHS)
        super().compile(**options)

    def _first_half(self, x: Any, shared: Any) -> Any:
        mixed, window, past = [], list[Tensor](), shared.past
        for tokens, (inputs, _, sight, is_read) in zip(x, shared.copies, strict=True):
            *query, key, value = self._heads(self._before_attention if is_read else self._keys_alone, tokens, inputs)
            own = key, value
            past = own if past is None else past
            if is_read:
                mixed.append(self._merged(sight.attend(*query, own, past), inputs))
            if shared.keeps:
                window = sight.window(own, past)
        return Passed(tuple(mixed), tuple(window))

    def _second_half(self, x: Any, mixed: Any, shared: Any) -> Any:
        read = [(tokens, copy) for tokens, copy in zip(x, shared.copies, strict=True) if copy.is_read]
        context = self._context_heads(read[0][1].inputs.text, read[0][1].inputs.pictures) if read else []
        done = (self._finished(*each, attended, context) for each, attended in zip(read, mixed.tokens, strict=True))
        return Passed(tuple(done), mixed.window)

    def _keys_alone(self, modulation: Callable[[int], Tensor], x: Tensor, turns: Tensor) -> list[Tensor]:
        return self._key_and_value(self.passes.modulate(x, 1 + modulation(1), modulation(0), self.eps), turns)

    def _finished(self, x: Tensor, copy: Copy, mixed: Tensor, context: Sequence[Tensor]) -> Tensor:
        inputs, prompted = copy.inputs, copy.prompted
        see = partial(attend_to_context, inputs.log_weights)
        if len(prompted) == 1 or not self.chunk_tokens:
            work = partial(self._after_attention, see if len(prompted) == 1 else partial(_by_prompt, see, prompted))
            return self._by_token(work, inputs, x, mixed, context=context)[0]
        # A chunk does not know where it lies, so each prompt's tokens are cut into chunks of their own.
        work, parts = partial(self._after_attention, see), []
        spans = (slice(*ends) for ends in pairwise(accumulate(prompted, initial=0)))
        for span, keys in zip(spans, _each_prompt(context, len(prompted)), strict=True):
            within = inputs._replace(groups=inputs.groups[:, span])
            parts.append(self._by_token(work, within, x[:, span], mixed[:, span], context=keys)[0])
        return torch.cat(parts, 1)


def _each_prompt(context: Sequence[Tensor], prompts: int) -> list[list[Tensor]]:
    key, value, *of_pictures = context
    return [[*pair, *of_pictures] for pair in zip(key.chunk(prompts, 1), value.chunk(prompts, 1), strict=True)]


def _by_prompt(see: Callable[..., Tensor], prompted: Sequence[int], query: Tensor, keys: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(map(see, query.split(list(prompted), 1), _each_prompt(keys, len(prompted)))), 1)
