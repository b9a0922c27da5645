"""Frozen weights and activation checkpoints that wait in the host's memory."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from halation.models.quantize import frozen_linears
from halation.sections import Section
from halation.torch_compat import tree_flatten, tree_unflatten
from halation.transfers import SideStream, host_buffer

_ALIGNMENT = 256  # bytes. A GPU's fastest matmuls want their operands to start on such a boundary.
_SLOTS = 2  # One block computes while the next arrives.


class OffloadConfig(Section):
    blocks: int = Field(default=0, ge=0, le=1000)  # of each expert
    activations: bool = False


class _HostBlock:
    """A block's frozen matrices lie in one buffer, so that one copy moves them all."""

    memory: Tensor | None = None

    def __init__(self, block: nn.Module) -> None:
        self.layers = frozen_linears(block)
        sizes = (-(-layer.weight.nbytes // _ALIGNMENT) * _ALIGNMENT for layer in self.layers)
        *self.starts, self.nbytes = accumulate(sizes, initial=0)
        self.before = self.after = self.first = self  # among the offloaded blocks of its stack


@dataclass
class _Slot:
    memory: Tensor
    block: _HostBlock | None = None
    arrival: Any = None  # the event after which the block's weights are there


@dataclass(eq=False)
class _Parked:
    values: Tensor
    device: torch.device


class Offload:
    """It moves nothing until `allocating` has given it memory, so that a plan can trace the network."""

    def __init__(self, stacks: Sequence[Sequence[nn.Module]], config: OffloadConfig) -> None:
        self.parked: dict[nn.Module, int] = {}  # the bytes of each block's latest checkpoint that went to the host
        self._blocks, self._slots, self._spare_buffers = list[_HostBlock](), list[_Slot](), list[Tensor]()
        self._current: _HostBlock | None = None
        self._side: SideStream | None = None
        self._carried: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages that the latest block returned
        for stack in stacks:
            self._stream(stack[len(stack) - config.blocks :])
            for block in stack if config.activations else ():
                block.forward = partial(self._checkpoint, block, block.forward)

    @property
    def matrices(self) -> list[Tensor]:
        return [layer.weight for block in self._blocks for layer in block.layers]

    @property
    def weight_bytes(self) -> int:
        """The host holds this much of the weights."""
        return sum(block.nbytes for block in self._blocks)

    @property
    def slot_bytes(self) -> int:
        """The device holds this much in their place."""
        return min(len(self._blocks), _SLOTS) * self._largest

    @property
    def _largest(self) -> int:
        return max((block.nbytes for block in self._blocks), default=0)

    @contextmanager
    def allocating(self, device: torch.device, base: "Offload | None" = None) -> Iterator[None]:
        """Hide the matrices while the rest of the network is given memory. Then give them the host's, or `base`'s."""
        forms = [torch.empty_like(matrix, device="meta") for matrix in self.matrices]
        self._slots, self._current, self._side = [], None, None
        self.release_checkpoints()
        for block in self._blocks:
            block.memory = None
            for layer in block.layers:
                layer.register_parameter("weight", None)
        yield
        for place, block in enumerate(self._blocks):
            if device.type != "meta":
                block.memory = base._blocks[place].memory if base else host_buffer(block.nbytes, device)
            for layer, start in zip(block.layers, block.starts, strict=True):
                form = forms.pop(0)
                layer.weight = nn.Parameter(form if block.memory is None else _view(block.memory, start, form), False)
        if device.type != "meta":
            self._side, slots = SideStream(device), self._blocks[:_SLOTS]
            self._slots = [_Slot(torch.empty(self._largest, dtype=torch.uint8, device=device)) for _ in slots]

    def release_checkpoints(self) -> None:
        self._spare_buffers.clear()

    def _stream(self, modules: Sequence[nn.Module]) -> None:
        blocks = [_HostBlock(module) for module in modules]
        for place, (module, block) in enumerate(zip(modules, blocks, strict=True)):
            # A pass that reaches either end turns round there.
            block.before = blocks[place - 1 if place else min(1, len(blocks) - 1)]
            block.after, block.first = blocks[place + 1] if block is not blocks[-1] else block, blocks[0]
            module.register_forward_pre_hook(partial(self._enter, block))
            module.register_forward_hook(partial(self._leave, block))
            for index, layer in enumerate(block.layers):
                layer.fetch = partial(self._fetch, block, index)
        self._blocks += blocks

    def _enter(self, block: _HostBlock, *_: Any) -> None:
        if self._slots:
            at_the_end = block.before if torch.is_grad_enabled() else block.first
            self._bring(block, at_the_end if block.after is block else block.after)

    def _leave(self, block: _HostBlock, module: nn.Module, inputs: Any, output: Any) -> None:
        """The copies start before a checkpoint runs again, since a selective one must repeat the same operations."""
        for x in tree_flatten(output)[0] if self._slots else ():
            if isinstance(x, Tensor) and x.requires_grad:
                x.register_hook(lambda _: self._bring(block, block.before))

    def _fetch(self, block: _HostBlock, index: int) -> Tensor:
        weight = block.layers[index].weight
        if not self._slots:
            return weight
        if block is not self._current:  # A user's code may call a layer by itself, or differentiate one.
            self._bring(block, block.before)
        return _view(self._load(block, block).memory, block.starts[index], weight)

    def _bring(self, block: _HostBlock, following: _HostBlock) -> None:
        assert self._side
        self._side.join(self._load(block, following).arrival)
        self._load(following, block)
        self._current = block

    def _load(self, block: _HostBlock, kept: _HostBlock) -> _Slot:
        """Return the slot that has the block, or start its copy to one that does not have `kept`."""
        if slot := next((each for each in self._slots if each.block is block), None):
            return slot
        assert self._side and block.memory is not None
        slot = min(self._slots, key=lambda each: (each.block is kept, each.block is not None))
        slot.block, slot.arrival = block, self._side.copy(slot.memory[: block.nbytes], block.memory)
        return slot

    def _checkpoint(self, block: nn.Module, forward: Callable[..., Any], *inputs: Any) -> Any:
        """Only what the block before returned leaves the device. All blocks share the rest, such as the text."""
        if not torch.is_grad_enabled():
            return forward(*inputs)
        leaves, tree = tree_flatten(inputs)  # A checkpoint saves no tensor that lies inside a tuple.
        self.parked[block] = 0
        with saved_tensors_hooks(partial(self._park, block), _unpark):
            output = checkpoint(lambda *flat: forward(*tree_unflatten(flat, tree)), *leaves, use_reentrant=False)
        self._carried = weakref.WeakSet(x.untyped_storage() for x in tree_flatten(output)[0] if isinstance(x, Tensor))
        return output

    def _park(self, block: nn.Module, x: Tensor) -> Tensor | _Parked:
        """All these copies are on the stream that computes, so a buffer can be used again without any wait."""
        if x.untyped_storage() not in self._carried or not x.numel():
            return x
        self.parked[block] += x.nbytes
        if not self._side:
            return _Parked(torch.empty_like(x, device="meta"), x.device)
        spare = self._spare_buffers
        spare.sort(key=len)
        if spare and len(spare[-1]) < x.nbytes:
            spare.pop()  # A larger one takes its place.
        fitting = next((place for place, each in enumerate(spare) if len(each) >= x.nbytes), None)
        buffer = host_buffer(x.nbytes, x.device) if fitting is None else spare.pop(fitting)
        parked = _Parked(_view(buffer, 0, x).copy_(x.detach(), non_blocking=True), x.device)
        weakref.finalize(parked, spare.append, buffer)
        return parked


def _unpark(saved: Tensor | _Parked) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    x = torch.empty(saved.values.shape, dtype=saved.values.dtype, device=saved.device)
    return x if saved.values.is_meta else x.copy_(saved.values, non_blocking=True)


def _view(memory: Tensor, start: int, like: Tensor) -> Tensor:
    return memory[start : start + like.nbytes].view(like.dtype).view(like.shape)


def offload_of(network: nn.Module) -> Offload | None:
    found = getattr(network, "_offload", None)
    return found if isinstance(found, Offload) else None


def offload_blocks(network: nn.Module, stacks: Sequence[Sequence[nn.Module]], config: OffloadConfig) -> None:
    """The last blocks of each stack wait on the host. With `activations`, this also checkpoints every block."""
    if config.blocks or config.activations:
        vars(network)["_offload"] = Offload(stacks, config)


def release_checkpoints(network: nn.Module) -> None:
    """Give back the host's memory that holds checkpoints during a step. The next step takes it again."""
    if offload := offload_of(network):
        offload.release_checkpoints()
