"""The network of a model family, as objectives, the sampler and callbacks see it."""

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from halation.data.batch import Batch, Clips, Cost, DataFacts, SampleShape, SoundFormat
from halation.data.end_frames import PictureEncoder
from halation.data.rng import SampleRNG, draw
from halation.device_memory import DecodingOutOfMemory, is_out_of_memory
from halation.devices import forked_rng, without_tf32
from halation.errors import HalationError
from halation.flops import Work
from halation.geometry import Size, check_size
from halation.models.conditions import ConditionEncoder, EmbeddingCache
from halation.models.config import ModelConfig
from halation.models.counting import WorkCounter
from halation.models.ema import EMA, EMAConfig
from halation.models.recipe import Recipe
from halation.models.tokens import Inputs, Prediction, Tokens, patchify
from halation.models.weights import default_weights
from halation.parallel.layout import listed_divisors
from halation.parallel.sequence import SequenceGroup
from halation.pretrained.pipeline import Pipeline
from halation.tokenizer import WanTokenizer
from halation.tokenizer.block_decoder import BlockDecoder

log = logging.getLogger(__name__)


class StoredModel(Protocol):
    @property
    def path(self) -> Path: ...
    def fingerprint(self) -> str: ...
    def fill(self, model: "Denoiser") -> None: ...


class Denoiser(nn.Module, ABC):
    """A family implements `prepare` and `predict`. Its network keeps its repeated layers in `network.blocks`."""

    patch_size = 1  # latent pixels on the side of a vision token
    condition_dropout = 0.0  # the share of training samples without their class or caption
    keep_in_fp32: tuple[str, ...] = ()  # parts of the names of weights that are never stored in a lower precision
    encoders: Mapping[str, ConditionEncoder] = {}
    attention_heads: int | None = None  # A family that splits its tokens over `sequence` says how many it has.
    packs_one_shape = True  # whether the samples of a micro-batch must all have one shape
    token_budget: int | None = None  # the most tokens in a micro-batch
    can_tokenize = True  # A plan that downloads nothing cannot, and takes every caption to be as long as it may be.
    chances = 1  # how many uniform draws each sample needs; the first decides whether its condition is dropped
    end_frames = 0  # how many frames of each clip it is given beside the latents: the first, and then the last
    image_encoder: PictureEncoder | None = None  # of those frames
    sound_format: SoundFormat | None = None  # set by a family that wants the clips' sound
    has_experts = False
    is_plain_transformer = False  # Its blocks differ only in their weights, and each attends over all tokens.
    pipeline: Pipeline | None = None  # the published model that it starts from
    base_owner: "Denoiser | None" = None  # the model whose frozen weights it shares
    recipe: Recipe | None = None  # how its makers sample from it
    boundary: float | None = None  # the sigma at which a model that has an expert for low noise switches to it
    noise_ranges: Sequence[tuple[float, float]] = ((0.0, 1.0),)  # of each such expert that it trains

    def __init__(
        self, config: ModelConfig, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype, network: nn.Module
    ) -> None:
        super().__init__()
        self.config, self.facts, self.network = config, facts, network
        self.tokenizer, self.precision, self.device = tokenizer, precision, tokenizer.device
        self.ema: EMA | None = None
        self.sequence = SequenceGroup()  # the ranks that share a micro-batch's tokens
        self.is_sampling = False
        self.is_frozen = False
        self.turn = 0  # The experts take turns by step, since sharded ranks must run the same blocks.
        self.stored: StoredModel | None = None  # It takes the place of `initial_weights`.
        self.base_sharers: list[Denoiser] = []
        self._warnings: set[str] = set()

    @abstractmethod
    def prepare(self, batch: Batch, latents: Clips, rng: SampleRNG) -> Inputs:
        """Return the clean tokens and the conditions, without the condition of each sample that `rng.dropped` marks."""

    @abstractmethod
    def predict(self, inputs: Inputs, noisy: Tokens, sigma: Tensor) -> Prediction:
        """Return the velocity at `noisy`. `sigma` is [B], or [B,T] for a family that has a level for each frame."""

    def rng(self, batch: Batch, latents: Clips) -> SampleRNG:
        """Return the samples' random numbers, which the loader has drawn ahead unless a callback changed the batch."""
        lengths, rng = self.noise_lengths(batch, latents), batch.get("draws")
        if not (rng and rng.serves(batch["seeds"], lengths)):
            rng = draw(batch["seeds"], self.chances, lengths).to(self.device)
        return rng._replace(dropped=[self.training and each[0] < self.condition_dropout for each in rng.chances])

    def noise_lengths(self, batch: Batch, latents: Clips) -> list[int]:
        return [clip.numel() for clip in latents]

    def noise(self, inputs: Inputs, rng: SampleRNG) -> Tokens:
        """Return standard normal noise for every token. It is drawn in the shape of the latents."""
        clips = [rng.noise_of(place, shape) for place, shape in enumerate(inputs.shapes)]
        return {"vision": patchify(torch.stack(clips) if len(set(inputs.shapes)) == 1 else clips, self.patch_size)}

    def work(self, inputs: Inputs, sigma: Tensor) -> Work:
        """Return the FLOPs of `predict` and its backward pass. PyTorch counts them once for each shape of latents."""
        shapes = Counter(() if self.is_sampling else inputs.shapes)
        return sum((self._counter.count(shape, sigma.ndim == 2, count) for shape, count in shapes.items()), Work())

    def work_settings(self) -> str:
        """Return all that the FLOPs may depend on, beside the shapes of the weights and of the latents."""
        return repr((self.config.model_dump(exclude={"activation_checkpointing", "token_budget"}), self.facts))

    def cost(self, sample: SampleShape) -> Cost:
        """Return the sample's tokens and FLOPs, which are used to balance the ranks, or refuse it by name."""
        self.check_clip(sample.name, sample.size, sample.frames)
        shape = torch.Size((self.tokenizer.latent_ch, *self.tokenizer.latent_grid(sample.size, sample.frames)))
        work = self.sample_work(sample, shape)
        if self.token_budget and work.tokens > self.token_budget:
            raise HalationError(
                f"{sample.name} has {work.tokens} tokens at {sample.size} and {sample.frames} frames, and "
                f"model.token_budget is {self.token_budget}; raise the budget, or lower data.size or data.frames"
            )
        return Cost(work.tokens, work.forward_flops + work.backward_flops, shape.numel())

    def sample_work(self, sample: SampleShape, shape: torch.Size) -> Work:
        """Return the work of a micro-batch of this sample alone, whose latents have this shape."""
        return self._counter.count(shape, False, 1)

    def check_clip(self, name: str, size: Size, frames: int) -> None:
        factor, patch = self.tokenizer.spatial_compression_factor, self.patch_size
        check_size(size, factor * patch, f"the size of {name}", f"the tokenizer's {factor} times the patch, {patch}")

    def check_sequence_parallel(self, size: int, ranks: int = 0) -> None:
        """Refuse a group that cannot share the heads, and name the sizes that suit both them and the job's `ranks`."""
        if (heads := self.attention_heads) is None and size > 1:
            raise HalationError(f"{type(self).__name__} cannot split its tokens; set parallel.sequence_parallel_size=1")
        if heads and heads % size:
            raise HalationError(
                f"parallel.sequence_parallel_size is {size}, which does not divide the model's {heads} attention "
                f"heads; use one of {listed_divisors(math.gcd(heads, ranks))}"
            )

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yield each entry of the network's state, whole and on the CPU. By default each module resets its own."""
        return default_weights(self.replica().network, seed)

    def add_adapters(self) -> None:
        """Put in the adapters that the config asks for, and freeze what they leave untrained."""

    def vocabulary(self) -> dict[str, int] | None:
        """Return that of a text tokenizer that was read from files, which must not change when a run resumes."""
        return None

    def texts_of(self, name: str, caption: str) -> Sequence[str]:
        """Return all that the encoders may be asked for on account of this caption."""
        return [caption]

    def share_base_of(self, owner: "Denoiser | None") -> None:
        """Compute with the frozen weights of a model that is allocated first, and hold only adapters."""
        vars(self)["base_owner"] = owner  # It must not become a submodule.
        if owner:
            (owner.base_owner or owner).base_sharers.append(self)

    def replica(self, frozen: bool = False) -> "Denoiser":
        """Return another model like this one for an objective's role. It starts from the same weights."""
        other = self.config.build(self.facts, self.tokenizer, self.precision)
        other.is_frozen, other.stored = frozen, self.stored
        return other

    @property
    def noise_range(self) -> tuple[float, float]:
        """These are the lowest and the highest sigma that `predict` may be trained on in this turn."""
        return self.noise_ranges[self.turn % len(self.noise_ranges)]

    def batches_guidance(self, latents: Tensor) -> bool:
        """Return whether both branches of the guidance share one call of the network. All ranks must agree."""
        return True

    def choose_expert(self, level: float) -> None:
        """The sampler says at which sigma it will call `predict` next."""

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """No sequence group shares the tokens of a sample."""
        sequence, self.sequence, self.is_sampling = self.sequence, SequenceGroup(), True
        try:
            with self.evaluating():
                yield
        finally:
            self.sequence, self.is_sampling = sequence, False

    @cached_property
    def embeddings(self) -> dict[str, EmbeddingCache]:
        return {name: EmbeddingCache(encoder, self.device) for name, encoder in self.encoders.items()}

    @cached_property
    def _counter(self) -> WorkCounter:
        return WorkCounter(self)

    @property
    def block_stacks(self) -> Sequence[Sequence[nn.Module]]:
        """A call of the network runs the blocks of one stack, in order."""
        return [list(self.network.get_submodule("blocks").children())]

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return [block for stack in self.block_stacks for block in stack]

    # cosmos-framework's callbacks know the network and the tokenizer by these names.
    net = property(lambda self: self.network)
    tokenizer_vision_gen = property(lambda self: self.tokenizer)

    def run_network(self, *inputs: Any, **named: Any) -> Any:
        """Call it in the run's precision. Only training is compiled, so sampling cannot alter training's graphs."""
        device = self.tokenizer.device
        with (
            # Its cache would hold a copy of every weight until the pass ends.
            torch.autocast(device.type, torch.bfloat16, self.precision == torch.bfloat16, cache_enabled=False),
            nullcontext() if self.training else torch.compiler.set_stance("force_eager"),
            without_tf32(device),
        ):
            return self.network(*inputs, **named)

    def decode(self, latents: Tensor, decoder: BlockDecoder | None = None) -> Tensor:
        """Return the tokenizer's pixels, in float32. A `decoder` goes on from the latents that it has had."""
        try:
            return (decoder or self.tokenizer).decode(latents).float()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise DecodingOutOfMemory(str(error)) from error
            raise

    def start_ema(self, config: EMAConfig) -> None:
        self.ema = EMA(self.network, config) if config.enabled else None
        self.config = self.config.model_copy()
        self.config._ema = config

    def ema_scope(self, context: str | None = None) -> AbstractContextManager[None]:
        """Compute with the averaged weights, where there are any. cosmos-framework passes a label for its log."""
        return self.ema.applied() if self.ema else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enter eval mode, and leave no trace on training: no gradients, and no draws from its random numbers."""
        was_training = self.training
        try:
            with torch.no_grad(), forked_rng(self.device):
                self.eval()
                yield
        finally:
            self.train(was_training)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)
