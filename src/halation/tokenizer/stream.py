"""Streaming a clip through a pure step, a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halation.tokenizer.kernels import Kernels

State = dict[nn.Module, Tensor]  # the last frames that each causal conv saw


class Relay(Protocol):
    """Carries state to and from chunks that run on other ranks."""

    def receive(self, layer: nn.Module) -> Tensor: ...

    def send(self, layer: nn.Module, frames: Tensor) -> None: ...


@dataclass(frozen=True)
class Plan:
    """How a step computes. Nothing here changes its result, beyond rounding."""

    kernels: Kernels = field(default_factory=Kernels)
    piece_bytes: int = 2**62  # A stage takes a chunk in pieces whose activations are no larger than this,
    shortest_piece: int = 4  # but which have at least this many frames.
    keeps_state: bool = True
    owns_state: bool = False  # lets the step empty the state that it is given, to free each tensor as it is replaced
    relay: Relay | None = None  # gives the state that the step was not given, and takes all that it leaves


class Stepped(NamedTuple):
    output: Tensor  # [B,C,T,H,W]
    state: State
    flops: int


Step = Callable[[Tensor, State | None, Plan], Stepped]


class Pass:
    """One chunk's way through the layers. The first chunk of a clip has no state, and is exactly one frame long."""

    def __init__(self, state: State | None, plan: Plan) -> None:
        self.first = state is None
        self.state = dict(state or {})
        self.kernels = plan.kernels
        self.is_relayed = plan.relay is not None
        self.flops = 0
        self._plan = plan
        if state and plan.owns_state:
            state.clear()

    def recall(self, layer: nn.Module) -> Tensor | None:
        if self._plan.relay and layer not in self.state:
            return self._plan.relay.receive(layer)
        return None if self.first else self.state.pop(layer)

    def remember(self, layer: nn.Module, frames: Tensor, count: int) -> None:
        """Keep the last `count` frames, with zeros for those before the clip began."""
        if self._plan.keeps_state:
            kept = frames[:, -count:]
            # A copy, so that the state does not keep the whole chunk alive.
            kept = kept.clone() if kept.shape[1] == count else F.pad(kept, (0,) * 6 + (count - 1, 0))
            if self._plan.relay:
                self._plan.relay.send(layer, kept)
            else:
                self.state[layer] = kept

    def in_pieces(self, layers: Callable[[Tensor], Tensor], x: Tensor, channels: int) -> Tensor:
        """Wide early stages go a few frames at a time, and stay in the cache; deep ones get the whole chunk, over which
        to spread the cost of reading their weights."""
        frames = self._plan.piece_bytes // (x[:, 0, :, :, 0].nbytes * channels)
        length = max(frames - frames % 4, self._plan.shortest_piece)
        return layers(x) if length >= x.shape[1] else torch.cat([layers(piece) for piece in x.split(length, 1)], 1)


def chunk_lengths(frames: int, longest: int) -> list[int]:
    """The first frame alone, then chunks of `longest` frames and what is left. Nothing is padded."""
    return [1, *(min(longest, frames - start) for start in range(1, frames, longest))]


def stream(step: Step, clip: Tensor, lengths: Iterable[int], plan: Plan) -> Iterator[Stepped]:
    """Run a step over [B,C,T,H,W] in chunks of the given lengths."""
    state, plan = None, replace(plan, keeps_state=clip.shape[2] > 1)
    for chunk in clip.split(list(lengths), dim=2):
        stepped = step(chunk, state, plan)
        state = stepped.state
        yield stepped


def collect(steps: Iterable[Stepped], whole: Tensor, start: int = 0) -> int:
    """Write the chunks one after another into the frames of `whole` from `start` on, and sum the FLOPs."""
    flops = 0
    for stepped in steps:
        stop = start + stepped.output.shape[2]
        whole[:, :, start:stop] = stepped.output
        start, flops = stop, flops + stepped.flops
    return flops
