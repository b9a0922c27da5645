"""What the trainer and the callbacks need of a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from halation.data.batch import Batch, Clips, Cost, SampleShape, SoundFormat
from halation.data.draws import Draws, draw
from halation.device_memory import is_out_of_memory
from halation.devices import forked_rng, without_tf32
from halation.errors import HalationError
from halation.flops import Work
from halation.models.ema import EMA
from halation.parallel.layout import listed_divisors
from halation.parallel.sequence import SequenceGroup
from halation.tokenizer import WanTokenizer


class StepOutput(TypedDict):
    sample_losses: Tensor  # [B]
    sigma: Tensor  # [B]
    work: Work
    metrics: NotRequired[dict[str, Tensor]]  # each [B], and NaN for a sample that lacks it


class DecodingOutOfMemory(torch.OutOfMemoryError):
    """It struck after the network's last collective, so the ranks of a sharded model are still in step."""


class DiffusionModel(nn.Module, ABC):
    """A network with its loss and its sampler, on a frozen tokenizer."""

    chances = 1  # how many uniform draws each sample needs, the first of which decides whether its condition is dropped
    needs_captions = False
    packs_one_shape = False  # whether a micro-batch's samples must all have one shape
    token_budget: int | None = None  # the most tokens in a micro-batch
    sound_format: SoundFormat | None = None  # set by a model that wants the clips' sound

    def __init__(self, network: nn.Module, tokenizer: WanTokenizer, precision: torch.dtype) -> None:
        super().__init__()
        self.network = network  # float32, with its repeated layers in `network.blocks`
        self.tokenizer = tokenizer
        self.precision = precision
        self.device = tokenizer.device
        self.ema: EMA | None = None
        self.sequence = SequenceGroup()  # shares out the tokens of `training_step`; sampling never splits them

    @abstractmethod
    def training_step(self, batch: Batch, latents: Clips) -> StepOutput:
        """The losses of a micro-batch. All that is random in them comes from the batch's seeds.

        The ranks of a sequence group give the same losses, and each reports the work of the whole micro-batch.
        """

    @abstractmethod
    def cost(self, sample: SampleShape) -> Cost:
        """By which samples are shared out. Raises `HalationError`, naming the sample, if the model cannot take it."""

    @abstractmethod
    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Each entry of the network's state, whole and on the CPU, one at a time."""

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.network.get_submodule("blocks").children())

    @property
    @abstractmethod
    def attention_heads(self) -> int: ...

    def check_sequence_parallel(self, size: int, ranks: int = 0) -> None:
        """Refuse a group that cannot share the heads, with the sizes that suit both them and the job's `ranks`."""
        if (heads := self.attention_heads) % size:
            raise HalationError(
                f"parallel.sequence_parallel_size is {size}, which does not divide the model's {heads} attention "
                f"heads; use one of {listed_divisors(math.gcd(heads, ranks))}"
            )

    def draws(self, batch: Batch, lengths: Sequence[int]) -> Draws:
        """With these lengths of noise. They are drawn now if the loader has not, or a callback changed the batch."""
        if (ahead := batch.get("draws")) and ahead.serve(batch["seeds"], lengths):
            return ahead
        return draw(batch["seeds"], self.chances, lengths).to(self.device)

    def decode(self, latents: Tensor) -> Tensor:
        """The tokenizer's pixels, in float32."""
        try:
            return self.tokenizer.decode(latents).float()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise DecodingOutOfMemory(str(error)) from error
            raise

    def run_network(self, *inputs: Any) -> Any:
        """In the run's precision. Outside training it is never compiled, so sampling cannot alter training's graphs."""
        with (
            # Its cache would hold a copy of every weight until the pass ends.
            torch.autocast(self.device.type, torch.bfloat16, self.precision == torch.bfloat16, cache_enabled=False),
            nullcontext() if self.training else torch.compiler.set_stance("force_eager"),
            without_tf32(self.device),
        ):
            return self.network(*inputs)

    def ema_scope(self) -> AbstractContextManager[None]:
        """Compute with the averaged weights, where there are any."""
        return self.ema.applied() if self.ema else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode that leaves no trace on training: no gradients, and no draws from its random numbers."""
        was_training = self.training
        try:
            with torch.no_grad(), forked_rng(self.device):
                self.eval()
                yield
        finally:
            self.train(was_training)
