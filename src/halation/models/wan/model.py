"""Wan's transformer, or its two experts, as a denoiser."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from halation.data.batch import Batch, Clips, DataFacts, SampleShape
from halation.data.rng import SampleRNG
from halation.device_memory import free_bytes, release_cached, reports_memory
from halation.errors import HalationError
from halation.flops import Work
from halation.geometry import Size
from halation.models.checkpointing import MODES
from halation.models.lora import LoraConfig, adapted_layers, add_lora, is_adapter, plain_name
from halation.models.materialize import Placement, materialize, starting_weights, store_in_precision
from halation.models.offload import OffloadConfig
from halation.models.text_conditioned import TextConditionedModel
from halation.models.tokens import Inputs, Prediction, Tokens, patchify, unpatchify
from halation.models.wan.adapters import starting_adapters
from halation.models.wan.block import KeptKeys, WanBlock
from halation.models.wan.experts import HIGH, LOW, ExpertPair, noise_ranges
from halation.models.wan.files import WanFiles
from halation.models.wan.image_condition import ImageCondition, count_end_frames
from halation.models.wan.network import (
    TIMESTEPS,
    Call,
    build_transformer,
    default_shift,
    expert_boundary,
    plain_forward,
)
from halation.models.wan.text_encoder import TEXT_TOKENS, TextEncoder
from halation.models.wan.text_keys import KEY_MULTIPLE, keys_for
from halation.models.wan.work import Lengths, Training, count_work
from halation.parallel.sharding import on_all_ranks
from halation.tokenizer import WanTokenizer

if TYPE_CHECKING:
    from halation.models.wan.config import WanConfig

_DEFAULT_IMAGE_TO_VIDEO = 0.3
_WORKING_WIDTHS = 8  # A block holds at most so many tensors of its width at once, beside its feed-forward layer's two.


class WanCondition(NamedTuple):
    text: Tensor  # [B, keys, width], cut a little after the longest caption
    kept: dict[str, KeptKeys | None]  # for the expert that has last sampled with this text
    may_be_given: bool  # If any clip may be given its first frame, every clip has a timestep for each frame.
    channels: Clips | None = None  # the mask and the latents of the given frames, [20,T,h,w] for each clip
    features: Tensor | None = None  # CLIP's, [B, given frames, tokens, width]


class WanModel(TextConditionedModel):
    """A call of the network takes one shape, and sharded ranks must call it equally often, so it packs one shape."""

    patch_size = 2
    chances = 2  # The second decides whether the first frame is given.
    block_class: type[WanBlock] = WanBlock
    network_forward: Callable[..., Any] = staticmethod(plain_forward)
    key_multiple = KEY_MULTIPLE
    gives_any_first_frame = False  # whether it can learn to take one, although its weights were not made to
    config: "WanConfig"
    network: Any
    pipeline: WanFiles

    def __init__(self, config: "WanConfig", facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> None:
        files = config.open_pipeline()
        ranges = noise_ranges(config.expert, boundary := expert_boundary(files), files.source)
        parts = partial(self.block_class, chunk_tokens=config.chunk_tokens), self.network_forward
        transformers = {name: build_transformer(files, name, tokenizer.device, *parts) for name in ranges}
        first, *others = transformers.values()
        super().__init__(config, facts, tokenizer, precision, ExpertPair(transformers) if others else first)
        self.transformers, self.sizes = transformers, first.config
        self.boundary, self.noise_ranges = boundary, list(ranges.values())
        self.pipeline, self.token_budget, self.condition_dropout = files, config.token_budget, config.caption_dropout
        self.shift, self.attention_heads = config.shift or default_shift(files), self.sizes.num_attention_heads
        self.recipe = files.variant.recipe if files.variant else None
        self.keep_in_fp32 = tuple(first._keep_in_fp32_modules)
        self._text = TextEncoder(files, self.sizes.text_dim, precision, self.device, config.ftfy)
        self.encoders = {"text": self._text}
        layers = first.blocks.named_modules(prefix="blocks")
        self._linears = [name for name, layer in layers if isinstance(layer, nn.Linear)]
        self._chosen: str | None = None  # by the sampler
        self._guests: dict[str, WanModel] = {}  # the expert that the run does not train, while a sample needs it
        is_made_to = bool(files.index.get("expand_timesteps"))
        self._takes_first_frame = is_made_to or self.gives_any_first_frame
        self._image = ImageCondition(self, files) if count_end_frames(files) else None
        if self._image:
            if config.image_to_video is not None:
                raise HalationError(f"{files.source} is always given a first frame; remove model.image_to_video")
            self.end_frames, self.image_encoder = self._image.count, self._image.encoder
            self.tasks = ("image_to_video" if self.end_frames == 1 else "first_last_frame_to_video",)
        elif self._takes_first_frame:
            self.tasks = (*self.tasks, "image_to_video")
        default = _DEFAULT_IMAGE_TO_VIDEO if is_made_to and not (config.causal and config.causal.distilled_steps) else 0
        self._image_to_video = default if config.image_to_video is None else config.image_to_video
        if self._image_to_video and not self._takes_first_frame:
            raise HalationError(
                f"model.image_to_video={self._image_to_video} needs a model that takes a first frame, and "
                f"{files.source} takes text alone; use Wan 2.2 TI2V-5B"
            )

    @property
    def trains_on_given_frames(self) -> bool:
        return bool(self.end_frames or self._image_to_video)

    @property
    def block_stacks(self) -> Sequence[Sequence[nn.Module]]:
        return [list(each.blocks) for each in self.transformers.values()]

    def add_adapters(self) -> None:
        for transformer in self.transformers.values() if (lora := self.config.lora).rank else ():
            layers = transformer.blocks.named_modules(prefix="blocks")
            add_lora(transformer, lora, adapted_layers(lora, [name for name, x in layers if isinstance(x, nn.Linear)]))

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        # A bad file of adapters is refused before any of the base is read.
        adapters = {name: starting_adapters(self.config, name, each, seed) for name, each in self.transformers.items()}
        for component, transformer in self.transformers.items():
            prefix, state = f"{component}." * (transformer is not self.network), transformer.state_dict()
            names = {plain_name(name): name for name in state if not is_adapter(name)}
            if not self.base_owner:
                stored = self.pipeline.weights_of(component)
                stored.check_fit({plain: state[name].shape for plain, name in names.items()})
                yield from ((prefix + name, stored[plain]) for plain, name in names.items())
            yield from ((prefix + name, x) for name, x in adapters.pop(component))

    def vocabulary(self) -> dict[str, int]:
        return self._text.tokenizer.get_vocab()

    def prepare(self, batch: Batch, latents: Clips, rng: SampleRNG) -> Inputs:
        keys = max(map(self._text_keys, batch["names"], self.captions(batch, rng)))
        text = self.embed("text", batch, rng)[:, :keys].clone()
        if self._image:
            condition = WanCondition(text, {}, False, *self._image(batch, latents))
            return Inputs.of_clips(latents, self.patch_size, condition, self.shift)
        given = self._given(batch, latents, rng)
        may_be_given = any(given) if self.is_sampling else self._image_to_video > 0
        return Inputs.of_clips(latents, self.patch_size, WanCondition(text, {}, may_be_given), self.shift, given)

    def _given(self, batch: Batch, latents: Clips, rng: SampleRNG) -> list[bool]:
        """Return whether each clip's first latent frame stays clean."""
        if self.is_sampling:
            return [task == "image_to_video" and not self._image for task in batch["tasks"]]
        drawn = zip(latents, rng.chances, strict=True)
        return [clip.shape[1] > 1 and chances[1] < self._image_to_video for clip, chances in drawn]

    def predict(self, inputs: Inputs, noisy: Tokens, sigma: Tensor) -> Prediction:
        component = self._chosen or list(self.transformers)[self.turn % len(self.transformers)]
        if component not in self.transformers:
            return self._guest(component).predict(inputs, noisy, sigma)
        if isinstance(self.network, ExpertPair):
            self.network.serving = component
        (text, _, may_be_given, channels, features), groups = inputs.condition, []
        call = Call(self.sequence, True, self._kept_keys(inputs, component))
        by_token = inputs.by_shape(inputs.per_token(sigma) * inputs.loss_mask["vision"][:, :1])
        for (shape, rows, tokens), (_, _, levels) in zip(inputs.by_shape(noisy["vision"]), by_token, strict=True):
            by_frame = sigma.ndim == 2 or (may_be_given and shape[1] > 1)
            levels = levels[:, :: tokens.shape[1] // shape[1], 0] if by_frame else sigma[rows]
            clips = unpatchify(tokens, shape, self.patch_size)
            if channels is not None:
                given = [each for each, other in zip(channels, inputs.shapes, strict=True) if other == shape]
                clips = torch.cat([clips, torch.stack(given).to(clips.dtype)], dim=1)
            pictures = None if features is None else features[rows].flatten(0, 1)
            output = self.run_network(clips, levels * TIMESTEPS, text[rows], pictures, call=call)
            groups.append(patchify(output.sample.float(), self.patch_size).view_as(tokens))
        return Prediction({"vision": self.sequence.sum(inputs.joined(groups))}, self.work(inputs, sigma))

    def work(self, inputs: Inputs, sigma: Tensor) -> Work:
        keys, by_frame = inputs.condition.text.shape[1], sigma.ndim == 2 or inputs.condition.may_be_given
        shapes = Counter(() if self.is_sampling else inputs.shapes)
        return sum((self._count(shape, keys, by_frame, samples) for shape, samples in shapes.items()), Work())

    def sample_work(self, sample: SampleShape, shape: torch.Size) -> Work:
        return self._count(shape, self._text_keys(sample.name, sample.caption), self._image_to_video > 0, 1)

    def batches_guidance(self, latents: Tensor) -> bool:
        fits = self._has_room([clip.shape for clip in latents] * 2, TEXT_TOKENS)
        return on_all_ranks(fits, self.network, self.device)

    def _count(self, shape: torch.Size, keys: int, by_frame: bool, samples: int) -> Work:
        tokens, timesteps = math.prod(shape[1:]) // self.patch_size**2, shape[1] if by_frame else 1
        return self._work_of(Lengths(tokens, timesteps, keys, self._picture_tokens, tokens**2), samples)

    def _work_of(self, lengths: Lengths, samples: int) -> Work:
        config, trains = self.config, not self.is_frozen
        rank, depth = config.lora.rank or 0, self.sizes.num_layers
        modes = config.activation_checkpointing.by_block(depth) if trains else [MODES[0]] * depth
        # A backward pass through a frozen model can only be for the sake of its input.
        training = Training(
            trains and not rank, trains, not trains, rank, self._adapted, modes, bool(config.chunk_tokens)
        )
        return count_work(self.sizes, training, lengths, samples)

    @cached_property
    def _adapted(self) -> list[frozenset[str]]:
        lora = self.config.lora
        names = [name.split(".", 2) for name in (adapted_layers(lora, self._linears) if lora.rank else ())]
        return [frozenset(name for _, at, name in names if int(at) == block) for block in range(self.sizes.num_layers)]

    @property
    def _picture_tokens(self) -> int:
        return self.end_frames * self.image_encoder.shape[0] if self.image_encoder else 0

    def _text_keys(self, name: str, caption: str) -> int:
        return keys_for(
            len(self._text.token_ids(name, caption)) if self.can_tokenize else TEXT_TOKENS, self.key_multiple
        )

    def _kept_keys(self, inputs: Inputs, component: str) -> KeptKeys | None:
        """A sample's steps share their inputs. Its experts follow one another, so only one's keys are held."""
        if not self.is_sampling or torch.is_grad_enabled() or len(set(inputs.shapes)) > 1:
            return None
        if component not in (kept := inputs.condition.kept):
            kept.clear()
            kept[component] = KeptKeys() if self._has_room(inputs.shapes, inputs.condition.text.shape[1]) else None
        return kept[component]

    def _has_room(self, shapes: Sequence[torch.Size], keys: int) -> bool:
        """Return whether half of the free memory holds a call without gradients, and the keys of all its blocks."""
        sizes, itemsize = self.sizes, self.precision.itemsize
        width = sizes.num_attention_heads * sizes.attention_head_dim
        tokens = sum(math.prod(shape[1:]) for shape in shapes) // self.patch_size**2
        working = tokens * (2 * sizes.ffn_dim * itemsize + _WORKING_WIDTHS * width * torch.float32.itemsize)
        kept = len(shapes) * sizes.num_layers * 2 * (keys + self._picture_tokens) * width * itemsize
        return reports_memory(self.device) and 2 * (working + kept) <= free_bytes(self.device)

    def choose_expert(self, level: float) -> None:
        self._chosen = LOW if self.boundary and level < self.boundary else HIGH

    @contextmanager
    def sampling(self) -> Iterator[None]:
        try:
            with super().sampling():
                yield
        finally:
            self._chosen = None
            if self._guests:
                self._guests.clear()
                release_cached(self.device)

    def _guest(self, component: str) -> "WanModel":
        """All its blocks wait on the host, so that a sample fits wherever training does."""
        if component not in self._guests:
            offload = OffloadConfig(blocks=self.pipeline.config(component).get("num_layers", 40))
            guest = self._like(expert="high" if component == HIGH else "low", lora=LoraConfig(), offload=offload)
            guest.is_frozen = guest.is_sampling = True
            store_in_precision(guest, set(guest.network.parameters()))  # It is stored as a base under adapters is.
            materialize(guest, Placement(), starting_weights(0))
            self._guests[component] = guest
        return self._guests[component]

    def _like(self, **changes: Any) -> "WanModel":
        return self.config.model_copy(update=changes).build(self.facts, self.tokenizer, self.precision)

    def check_task(self, task: str) -> None:
        super().check_task(task)
        self.pipeline.check_experts()

    def check_clip(self, name: str, size: Size, frames: int) -> None:
        super().check_clip(name, size, frames)
        positions, side = self.sizes.rope_max_seq_len, self.tokenizer.spatial_compression_factor
        longest, widest = self.tokenizer.get_pixel_num_frames(positions), positions * side * self.patch_size
        if frames > longest or max(size) > widest:
            raise HalationError(
                f"{name} has {frames} frames of {size}, and the model has positions for {longest} frames and "
                f"{widest} pixels a side; use fewer frames or a smaller size"
            )
