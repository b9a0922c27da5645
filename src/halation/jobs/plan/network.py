"""A model's own training step, traced through one block of each kind."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halation.data.batch import Batch, Clips
from halation.data.pixels import stacked
from halation.flops import Work
from halation.jobs.plan.operations import tensors_in
from halation.jobs.plan.tracing import Stretch, Trace, hollow_out
from halation.jobs.plan.workload import Drawn
from halation.models.base import DiffusionModel
from halation.parallel.sequence import SequenceGroup


class Weight(NamedTuple):
    rows: int
    elements: int
    itemsize: int
    is_trained: bool

    def share(self, shards: int) -> int:
        """The elements that the first rank holds."""
        return -(-self.rows // shards) * self.elements // self.rows


class Network:
    """Takes a model that is on the meta device, and leaves it fit for nothing else."""

    def __init__(self, model: DiffusionModel, is_sharded: bool) -> None:
        self.model = model
        blocks = model.blocks
        inner = {id(value) for block in blocks for value in block.parameters()}
        outer = [value for value in model.network.parameters() if id(value) not in inner]
        self.outer_weights = _weights(outer)
        self.block_weights = [_weights(list(block.parameters())) for block in blocks]
        self.weights = [weight for weights in (self.outer_weights, *self.block_weights) for weight in weights]
        kinds: dict[object, list[nn.Module]] = {}
        for index, (block, weights) in enumerate(zip(blocks, self.block_weights, strict=True)):
            # The first may need no gradient for its input, and the last may skip work that no loss reads.
            kinds.setdefault(index if index in (0, len(blocks) - 1) else weights, []).append(block)
        self._copies = {alike[0]: len(alike) for alike in kinds.values()}
        model.network.blocks = nn.ModuleList(self._copies)
        self._narrowed = model.precision if is_sharded and model.precision != torch.float32 else None
        if self._narrowed:  # as FSDP gathers them
            model.network.blocks.to(self._narrowed)
        hollow_out(model.network)

    def gathered_bytes(self, block: Iterable[Weight]) -> int:
        return sum(each.elements * (self._narrowed or each).itemsize for each in block)

    def work(self, pack: Sequence[Drawn]) -> Work:
        """What the step would report. That follows from the samples and the config, so no block has to run."""
        blocks, self.model.network.blocks = self.model.network.blocks, nn.ModuleList()
        try:
            with torch.no_grad(), Trace():
                return self.model.train().training_step(*self._inputs(pack))["work"]
        finally:
            self.model.network.blocks = blocks

    def trace(self, pack: Sequence[Drawn], sequence_size: int) -> tuple[list[Stretch], Work]:
        """The forward and backward passes on the first rank of a sequence group, with no caption dropped."""
        model, trace, inputs = self.model.eval(), Trace(), self._inputs(pack)
        if sequence_size > 1:
            model.sequence = _ImaginedGroup(object(), 0, sequence_size, trace=trace)  # type: ignore[arg-type]
        try:
            # Warnings of the kernels chosen would be about a CPU's.
            with warnings.catch_warnings(action="ignore", category=UserWarning), self._divided(trace), trace:
                output = model.training_step(*inputs)
                trace.stretches.append(Stretch(is_backward=True))
                output["sample_losses"].sum().backward()
        finally:
            model.sequence = SequenceGroup()
        return trace.stretches, output["work"]

    @contextmanager
    def _divided(self, trace: Trace) -> Iterator[None]:
        """A stretch begins wherever a pass enters a block."""

        def enter(block: nn.Module, inputs: Any) -> None:
            if not trace.stretches[-1].is_backward:
                trace.stretches.append(Stretch(self._copies[block]))

        def leave(block: nn.Module, inputs: Any, outputs: Any) -> None:
            backward = Stretch(self._copies[block], is_backward=True)
            for output in tensors_in(outputs):
                if output.requires_grad:
                    output.register_hook(partial(come_back, backward))

        def come_back(stretch: Stretch, gradient: Tensor) -> None:
            if stretch not in trace.stretches:
                trace.stretches.append(stretch)

        def take_gradient(weight: Tensor) -> None:
            trace.stretches[-1].gradients += weight.numel() * torch.float32.itemsize
            weight.grad = None

        with ExitStack() as hooks:
            for block in self._copies:
                hooks.enter_context(block.register_forward_pre_hook(enter))
                hooks.enter_context(block.register_forward_hook(leave))
            for weight in (weight for weight in self.model.network.parameters() if weight.requires_grad):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(take_gradient))
            yield

    def _inputs(self, pack: Sequence[Drawn]) -> tuple[Batch, Clips]:
        model, tokenizer, samples = self.model, self.model.tokenizer, [drawn.sample for drawn in pack]
        views = [drawn.sample.view(drawn.seed) for drawn in pack]
        actions = [sample.read_actions(view) for sample, view in zip(samples, views, strict=True)]
        sound = model.sound_format
        batch = Batch(
            pixels=[],
            labels=torch.zeros(len(pack), dtype=torch.long),
            seeds=[drawn.seed for drawn in pack],
            names=[sample.name for sample in samples],
            captions=[view.caption for view in views],
            fps=[sample.fps for sample in samples],
            actions=[None if steps is None else torch.tensor(steps) for steps in actions],
            sounds=[
                torch.zeros(sound.channels, round(each.frames / each.fps * sound.rate))
                if sound and each.has_sound
                else None
                for each in samples
            ],
        )
        with Trace():
            return batch, stacked([tokenizer.empty_latents(1, each.size, each.frames)[0] for each in samples])


def _weights(parameters: list[nn.Parameter]) -> tuple[Weight, ...]:
    return tuple(Weight(len(each), each.numel(), each.itemsize, each.requires_grad) for each in parameters)


@dataclass(frozen=True)
class _ImaginedGroup(SequenceGroup):
    """Gives the shapes that the other ranks would send."""

    trace: Trace | None = None

    def to_heads(self, x: Tensor, total: int) -> Tensor:
        outgoing = x.unflatten(1, (self.size, x.shape[1] // self.size)).transpose(0, 1).contiguous()
        return _Exchange.apply(outgoing, (total, *outgoing.shape[2:]), self)

    def to_tokens(self, x: Tensor) -> Tensor:
        shape = (self.size, self.lengths(len(x))[self.rank], *x.shape[1:])
        return _Exchange.apply(x.contiguous(), shape, self).transpose(0, 1).flatten(1, 2)

    def sum(self, x: Tensor) -> Tensor:
        return x


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, shape: tuple[int, ...], group: _ImaginedGroup) -> Tensor:
        context.shape, context.group = x.shape, group
        return _exchange(x, shape, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _exchange(gradient, context.shape, context.group), None, None


def _exchange(x: Tensor, shape: Sequence[int], group: _ImaginedGroup) -> Tensor:
    assert group.trace
    group.trace.stretches[-1].exchanged += x.nbytes * (group.size - 1) // group.size
    group.trace.stretches[-1].exchanges += 1
    return x.new_empty(shape)
