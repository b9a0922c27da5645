"""Trace the objective's own training step through one block of each kind."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from halation.data.batch import ROBOT_STATE, Batch, Clips, stand_in_batch
from halation.data.pixels import stacked
from halation.flops import Work
from halation.models.checkpointing import CheckpointingConfig, checkpoint_blocks
from halation.models.denoiser import Denoiser
from halation.models.lora import is_adapter
from halation.models.materialize import Placement, checkpoints_itself, materialize
from halation.models.offload import offload_of
from halation.models.quantize import frozen_matrices
from halation.objectives.base import MODEL, Objective
from halation.parallel.sequence import SequenceGroup
from halation.plan.inputs import Pack
from halation.plan.operations import tensors_in
from halation.plan.tracing import Stretch, Trace, fake_parameters, fake_tensor


class Weight(NamedTuple):
    rows: int
    elements: int
    itemsize: int
    is_trained: bool
    is_whole: bool  # on every rank, as a quantised or offloaded matrix is
    is_shared: bool = False  # with another role, which holds its memory

    def shard_shape(self, shards: int) -> torch.Size:
        """Return the rows that the first rank holds, and the elements in each."""
        return torch.Size([self.rows if self.is_whole else -(-self.rows // shards), self.elements // self.rows])

    def share(self, shards: int) -> int:
        return self.shard_shape(shards).numel()


class Traced(NamedTuple):
    stretches: list[Stretch]
    work: Work
    parked: int  # the bytes of activations that wait on the host between the passes


def bytes_of(weights: Iterable[Weight], shards: int = 1, *, trained_only: bool = False) -> int:
    return sum(each.share(shards) * each.itemsize for each in weights if each.is_trained or not trained_only)


class Network:
    """The models of an objective's roles. They come on the meta device, and afterwards can only be traced."""

    def __init__(self, objective: Objective, is_sharded: bool) -> None:
        self._objective, self.model, self.models = objective, objective.models[MODEL], [*objective.models.values()]
        for model in self.models:
            materialize(model, Placement(training=True), weights=None)
        self.reads_pixels, self.calls_by_block = objective.reads_pixels, objective.calls_by_block
        self.roles = [role for role, model in objective.models.items() if not model.is_frozen]
        self.turns, self.depth = len(self.model.block_stacks), len(self.model.block_stacks[0])
        inner = {value for model in self.models for block in model.blocks for value in block.parameters()}
        self._whole = {matrix for model in self.models for matrix in frozen_matrices(model.network)}
        outer = (each for model in self.models for each in model.parameters() if each not in inner)
        sharers = (each for model in self.models if model.base_owner for each in model.named_parameters())
        self._shared = {value for name, value in sharers if not is_adapter(name)}
        self.outer_weights, weights = self._weights(outer), self._weights
        self._stacks = [[weights(each.parameters()) for each in stack] for x in self.models for stack in x.block_stacks]
        self.block_weights = [block for stack in self._stacks for block in stack]
        self.weights = [x for weights in (self.outer_weights, *self.block_weights) for x in weights if not x.is_shared]
        self.averaged_weights = weights(self.model.parameters())
        self.saved_weights = weights(each for role in self.roles for each in objective.models[role].parameters())
        self.scale_bytes = sum(each.nbytes for model in self.models for x in model.blocks for each in x.buffers())
        self.slot_bytes = sum(offload.slot_bytes for each in self.models if (offload := offload_of(each.network)))
        self._narrowed = self.model.precision if is_sharded and self.model.precision != torch.float32 else None
        self._copies: dict[nn.Module, int] = {}
        self._kinds = {block: weights(block.parameters()) for model in self.models for block in model.blocks}
        self._all_blocks = {holder: holder.blocks for model in self.models for holder in _holders(model)}
        self.mixes_modes = all(map(checkpoints_itself, self.models))  # Other families count FLOPs for one mode.
        for model in self.models:
            self._keep_one_block_of_each_kind(model)
            for embeddings in model.embeddings.values():  # The trace counts the clone as an allocation.
                embeddings.stand_in = lambda shape: fake_tensor(shape, torch.float32).clone()

    def checkpointed(self, chosen: CheckpointingConfig) -> Self:
        """Switch to these modes. Unless the network `mixes_modes`, they must be those that it was built with."""
        if chosen == self.model.config.activation_checkpointing:
            return self
        self._copies = {}
        for model in self.models:
            model.config = model.config.model_copy(update={"activation_checkpointing": chosen})
            for holder in _holders(model):
                holder.blocks = self._all_blocks[holder]
                if not model.is_frozen:
                    checkpoint_blocks(holder.blocks, chosen)
            self._keep_one_block_of_each_kind(model)
        return self

    def gathered_bytes(self, block: Iterable[Weight]) -> int:
        return sum(each.elements * (self._narrowed or each).itemsize for each in block if not each.is_whole)

    def offloaded_bytes(self, blocks: int) -> int:
        """Return the bytes of the frozen matrices in so many of the last blocks of each stack."""
        last = (block for stack in self._stacks for block in stack[len(stack) - blocks :])
        return bytes_of(each for block in last for each in block if each.is_whole and not each.is_shared)

    @cached_property
    def guest_bytes(self) -> int:
        """An expert that is not trained has blocks like those of the first stack, without adapters."""
        weights = [each for block in self._stacks[0] for each in block]
        frozen = bytes_of(each for each in weights if not each.is_trained)
        return frozen or sum(each.elements for each in weights) * self.model.precision.itemsize

    @cached_property
    def text_encoder_bytes(self) -> int:
        return max((each.weight_bytes() for model in self.models for each in model.encoders.values()), default=0)

    def work(self, pack: Pack) -> Work:
        """Return what the step would report. That follows from the samples and the config, so no block has to run."""
        with ExitStack() as restore:
            for model in self.models:
                for holder in _holders(model.train(not model.is_frozen)):
                    restore.callback(setattr, holder, "blocks", holder.blocks)
                    holder.blocks = nn.ModuleList()
            inputs, total = self._inputs(pack), Work()
            restore.callback(self._objective.take_turn, 0)
            for turn, role, share in self._objective.typical_steps():
                self._objective.take_turn(turn)
                with Trace():
                    work = self._objective.loss(role, *inputs)["work"]
                total += work if share == 1 else Work(*(round(share * each) for each in astuple(work)))
            return total

    def trace(self, pack: Pack, sequence_size: int) -> Traced:
        """Trace the forward and backward passes on the first rank of a sequence group, with no caption dropped."""
        trace, inputs, work = Trace(), self._inputs(pack), Work()
        with ExitStack() as restore:
            for model in self.models:
                restore.callback(setattr, model.eval(), "sequence", model.sequence)
                if sequence_size > 1:
                    model.sequence = _ImaginedGroup(sequence_size, trace)
            # Warnings of the kernels chosen would be about a CPU's.
            with warnings.catch_warnings(action="ignore", category=UserWarning), self._divided(trace), trace:
                for role in self.roles:
                    output = self._objective.loss(role, *inputs)
                    trace.stretches.append(Stretch(is_backward=True))
                    output["sample_losses"].sum().backward()
                    trace.stretches.append(Stretch())  # The next role's forward pass starts here.
                    work += output["work"]
        offloads = filter(None, (offload_of(model.network) for model in self.models))
        parked = sum(size * self._copies[block] for each in offloads for block, size in each.parked.items())
        return Traced(trace.stretches[:-1], work, parked)

    def _weights(self, parameters: Iterable[nn.Parameter]) -> tuple[Weight, ...]:
        whole, shared = self._whole, self._shared
        return tuple(
            Weight(len(p), p.numel(), p.itemsize, p.requires_grad, p in whole, p in shared) for p in parameters
        )

    def _keep_one_block_of_each_kind(self, model: Denoiser) -> None:
        for holder in _holders(model):
            kinds, last = defaultdict(list), len(holder.blocks) - 1
            modes = model.config.activation_checkpointing.by_block(len(holder.blocks))
            for index, block in enumerate(holder.blocks):
                # The first may need no gradient for its input, and the last may skip work that no loss reads.
                kinds[index if index in (0, last) else (self._kinds[block], modes[index])].append(block)
            self._copies |= {alike[0]: len(alike) for alike in kinds.values()}
            holder.blocks = nn.ModuleList(alike[0] for alike in kinds.values())
            if self._narrowed:  # FSDP gathers the blocks in this dtype.
                holder.blocks.to(self._narrowed)
        fake_parameters(model.network)

    @contextmanager
    def _divided(self, trace: Trace) -> Iterator[None]:
        """Begin a new stretch of the trace wherever a forward or backward pass enters a block."""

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
            for weight in (each for model in self.models for each in model.parameters() if each.requires_grad):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(take_gradient))
            yield

    def _inputs(self, pack: Pack) -> tuple[Batch, Clips]:
        tokenizer, sound, samples = self.model.tokenizer, self.model.sound_format, [drawn.sample for drawn in pack]
        batch = stand_in_batch([drawn.seed for drawn in pack], torch.device("cpu"), 0)
        for place, (sample, seed, _) in enumerate(pack):
            view = sample.view(seed)
            batch["names"][place], batch["captions"][place], batch["fps"][place] = sample.name, view.caption, sample.fps
            batch.setdefault("starts", []).append(sample.start_s(view))
            if (actions := sample.read_actions(view)) is not None:
                batch["actions"][place] = torch.tensor(actions)
            if sound and sample.has_sound:
                batch["sounds"][place] = torch.zeros(sound.channels, round(sample.frames / sample.fps * sound.rate))
        if (robot := self.model.facts.robot) and robot.state_columns:
            batch["extras"] = {ROBOT_STATE: [torch.tensor(x.read_state(x.view(seed))) for x, seed, _ in pack]}
        with Trace():
            return batch, stacked([tokenizer.empty_latents(1, each.size, each.frames)[0] for each in samples])


def _holders(model: Denoiser) -> list[Any]:
    """Return the modules that hold a stack of blocks: the network, or else each of its experts."""
    return [model.network] if hasattr(model.network, "blocks") else list(model.network.children())


class _ImaginedGroup(SequenceGroup):
    """The first rank of a sequence group. It sends nothing, and receives tensors of the shapes that it really would."""

    def __init__(self, size: int, trace: Trace) -> None:
        super().__init__(object(), 0, size)  # type: ignore[arg-type]
        self.trace = trace

    def sum(self, x: Tensor) -> Tensor:
        return x

    def _all_to_all(self, x: Tensor, received: list[int], sent: list[int]) -> Tensor:
        return _Exchange.apply(x, sum(received), self)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, rows: int, group: _ImaginedGroup) -> Tensor:
        context.rows, context.group, now = len(x), group, group.trace.stretches[-1]
        now.exchanged += x.nbytes * (group.size - 1) // group.size
        now.exchanges += 1
        return x.new_empty(rows, *x.shape[1:])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Exchange.apply(gradient, context.rows, context.group), None, None
