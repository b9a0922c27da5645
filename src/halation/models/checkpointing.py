"""Activation checkpointing: the modes, and which block has which."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_serializer, model_validator
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from halation.limits import MAX_GIB
from halation.sections import Section
from halation.torch_compat import varlen_attention_operator

Mode = Literal["none", "selective", "attention", "full"]
MODES: tuple[Mode, ...] = ("none", "selective", "attention", "full")  # Each is slower and holds less than the last.

_aten = torch.ops.aten
_ATTENTION = [
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    varlen_attention_operator(),
]
_PRODUCTS = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten._grouped_mm.default,
    _aten.convolution.default,
]


class CheckpointingConfig(Section):
    mode: Literal[Mode, "auto"] = "none"
    memory_budget_gib: float | None = Field(default=None, gt=0, le=MAX_GIB)  # of a step's activations, under `auto`
    _last: tuple[Mode, ...] = ()

    @classmethod
    def chosen(cls, mode: Mode, last: Sequence[Mode] = ()) -> Self:
        """Return what `auto` has come to. `last` has other modes for the last blocks of each stack."""
        config = cls(mode=mode)
        config._last = tuple(last)
        return config

    def by_block(self, depth: int) -> list[Mode]:
        """`auto` is settled as training begins, so a model that still has it is not being trained."""
        mode = "none" if self.mode == "auto" else self.mode
        return [*[mode] * (depth - len(self._last)), *self._last]

    @model_serializer(mode="wrap")
    def _without_unset_budget(self, serialize: Any) -> dict[str, Any]:
        """Runs and exports that do not use the key are stored as they were before it existed."""
        return {key: value for key, value in serialize(self).items() if value is not None}

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.memory_budget_gib and self.mode != "auto":
            raise ValueError(f"memory_budget_gib does nothing in the mode {self.mode}; set mode to auto, or remove it")
        return self


class SelfCheckpointing(nn.Module):
    """A block that applies its mode itself. It may have any of them, whatever its neighbours have."""

    mode: Mode = "none"


def checkpointed(function: Callable[..., Any], mode: Mode, sums_in_place: bool = False) -> Callable[..., Any]:
    """`selective` keeps the results of all products, so it repeats no counted FLOP.

    With `sums_in_place`, the function may add one product into the result of another, and change none in another way.
    Both are then kept as one tensor, and neither is repeated.
    """
    if mode == "none":
        return function
    sums = [_aten.addmm.out] * sums_in_place
    kept = {"selective": _ATTENTION + _PRODUCTS + sums, "attention": _ATTENTION}.get(mode)
    contexts = partial(create_selective_checkpoint_contexts, kept, sums_in_place) if kept else noop_context_fn
    return partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def checkpoint_blocks(stack: Sequence[nn.Module], config: CheckpointingConfig) -> None:
    """Wrap `forward`, not the module, so that parameter names do not depend on the mode."""
    for block, mode in zip(stack, config.by_block(len(stack)), strict=True):
        if isinstance(block, SelfCheckpointing):
            block.mode = mode
        elif mode != "none":
            block.forward = checkpointed(block.forward, mode)
