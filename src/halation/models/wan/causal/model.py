"""A block-causal Wan as a denoiser."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from halation.data.batch import Batch, Clips, DataFacts, SampleShape
from halation.data.rng import SampleRNG
from halation.data.shots import cue_of, parse_shots
from halation.errors import HalationError
from halation.flops import Work
from halation.geometry import Size
from halation.models.causal.model import BlockCausalModel, Sees
from halation.models.causal.stream import BlockStream
from halation.models.conditions import Captioned
from halation.models.recipe import Recipe
from halation.models.text_conditioned import Generated, Generation
from halation.models.tokens import Inputs, Prediction, Tokens, patchify, unpatchify
from halation.models.wan.causal.block import CausalBlock
from halation.models.wan.causal.network import CausalCall, KVCache, causal_forward
from halation.models.wan.causal.teachers import PublishedWeights, teacher_settings
from halation.models.wan.model import WanModel
from halation.models.wan.network import TIMESTEPS
from halation.models.wan.work import Lengths
from halation.tokenizer import WanTokenizer
from halation.transfers import to_device

if TYPE_CHECKING:
    from halation.models.wan.config import WanConfig

_STEPS, _GUIDANCE = 50, 3.0  # LongLive's, before distillation
_SETTLED_FRAMES = 32  # The VAE sees fewer latent frames back, so the blank frames after these all have one latent.


class CausalCondition(NamedTuple):
    text: Tensor  # [B, prompts, keys, width], cut a little after the longest text
    switches: tuple[int, ...]  # the latent frame at which each prompt begins
    cuts: list[tuple[int, ...]]  # of each sample
    channels: Tensor | None  # the mask and the latents of a given frame, [B,20,T,h,w]
    features: Tensor | None  # CLIP's, [B, tokens, width]


class CausalWanModel(WanModel, BlockCausalModel):
    block_class, network_forward = CausalBlock, staticmethod(causal_forward)
    key_multiple = 16  # Every prompt of a clip has keys of its own.
    gives_any_first_frame = True
    recipe: Recipe

    def __init__(self, config: "WanConfig", facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> None:
        super().__init__(config, facts, tokenizer, precision)
        assert config.causal
        if self.boundary or self.end_frames > 1:
            has = "two experts, which cannot share a cache" if self.boundary else "a last frame, which a stream lacks"
            raise HalationError(f"model.causal: {self.pipeline.source} needs {has}; use another variant of Wan")
        self.causal = causal = config.causal
        if causal.renoise and not causal.distilled_steps:
            raise HalationError("model.causal.renoise is for a distilled model; set distilled_steps, or remove it")
        self.opening_frames = _SETTLED_FRAMES * self.end_frames
        negative = self.pipeline.variant.recipe.negative_prompt if self.pipeline.variant else ""
        steps, guidance = (causal.distilled_steps, 1.0) if causal.distilled_steps else (_STEPS, _GUIDANCE)
        guidance = guidance if causal.cfg_scale is None else causal.cfg_scale
        self.recipe = Recipe(steps, guidance, negative, solver="renoise" if causal.renoise else "unipc")

    def prepare(self, batch: Batch, latents: Clips, rng: SampleRNG) -> Inputs:
        if len({clip.shape for clip in latents}) > 1:
            raise HalationError("a causal model takes clips of one shape in a micro-batch")
        block, frames, names = self.causal.frames_per_block, latents[0].shape[1], batch["names"]
        self.causal.check_filled(names[0], frames)
        starts, texts, cuts = batch.get("starts") or [0.0] * len(names), [], []
        for name, caption, fps, start, dropped in zip(
            names, batch["captions"], batch["fps"], starts, rng.dropped, strict=True
        ):
            cues = [cue_of(parse_shots(name, caption), place, block, fps, start) for place in range(frames // block)]
            texts.append([Captioned(name, "" if dropped else cue.text) for cue in cues])
            cuts.append(tuple(place * block for place, cue in enumerate(cues) if cue.is_cut))
        changes = [0, *(at for at, (was, now) in enumerate(pairwise(zip(*texts, strict=True)), 1) if was != now)]
        text = self._embedded([[each[at] for at in changes] for each in texts])
        condition = CausalCondition(text, tuple(at * block for at in changes), cuts, None, None)
        if self._image:
            channels, features = self._image(batch, latents)
            pictures = None if features is None else features.flatten(1, 2)
            condition = condition._replace(channels=torch.stack(channels), features=pictures)
        return Inputs.of_clips(latents, self.patch_size, condition, self.shift, self._given(batch, latents, rng))

    def predict(self, inputs: Inputs, noisy: Tokens, sigma: Tensor) -> Prediction:
        frames, causal = inputs.shapes[0][1], self.causal
        if self.sees == "bidirectional":
            causal = causal.model_copy(update={"frames_per_block": frames, "window_frames": None})
        clean = self._clips(inputs, inputs.clean) if self.sees == "teacher_forced" else None
        levels = sigma.reshape(len(sigma), -1) * self._is_noised(inputs)
        velocity = self._velocity(inputs, self._run(inputs, noisy, levels, CausalCall(causal, clean)))
        return Prediction(velocity, self.work(inputs, sigma))

    def work(self, inputs: Inputs, sigma: Tensor) -> Work:
        _, prompts, keys, _ = inputs.condition.text.shape
        return self._work_of(self._clip_lengths(inputs.shapes[0], keys, prompts), len(inputs.shapes))

    def sample_work(self, sample: SampleShape, shape: torch.Size) -> Work:
        keys = max(self._text_keys(sample.name, text) for text in self.texts_of(sample.name, sample.caption))
        prompts = min(len(parse_shots(sample.name, sample.caption)), shape[1] // self.causal.frames_per_block)
        return self._work_of(self._clip_lengths(shape, keys, prompts), 1)

    def block_of(self, inputs: Inputs, start: int) -> Inputs:
        (channels, frames, *grid), block, condition = inputs.shapes[0], self.causal.frames_per_block, inputs.condition
        own = slice(start, start + block) if start < frames else slice(frames - block, frames)

        def cut(tokens: Tokens) -> Tensor:
            return tokens["vision"].view(len(inputs.shapes), frames, -1, channels * self.patch_size**2)[:, own]

        prompt = sum(each <= start for each in condition.switches) - 1
        condition = condition._replace(text=condition.text[:, prompt : prompt + 1], switches=(0,))
        if (given := condition.channels) is not None:
            given = given[:, :, own] if start < frames else given[:, :, -1:].expand(-1, -1, block, -1, -1)
        clean, mask = (cut(tokens).flatten(0, 2) for tokens in (inputs.clean, inputs.loss_mask))
        return Inputs(
            {"vision": clean},
            {"vision": torch.ones_like(mask) if start else mask},
            {"vision": [len(clean) // len(inputs.shapes)] * len(inputs.shapes)},
            [torch.Size((channels, block, *grid))] * len(inputs.shapes),
            condition._replace(channels=given),
            inputs.shift,
        )

    def with_prompt(self, inputs: Inputs, name: str, text: str, cuts: Sequence[int] | None = None) -> Inputs:
        samples, condition = len(inputs.shapes), inputs.condition
        condition = condition._replace(text=self._embedded([[Captioned(name, text)]] * samples), switches=(0,))
        return replace(inputs, condition=condition if cuts is None else condition._replace(cuts=[(*cuts,)] * samples))

    def new_cache(self) -> KVCache:
        return KVCache()

    def step(self, block: Inputs, noisy: Tokens, sigma: float, cache: KVCache) -> Prediction:
        output = self._run(block, noisy, sigma * self._is_noised(block), CausalCall(self.causal, cache=cache))
        return Prediction(self._velocity(block, output), self._block_work(block, cache.frames, is_read=True))

    def remember(self, block: Inputs, clean: Tokens, cache: KVCache) -> Work:
        work, zeros = self._block_work(block, cache.frames, is_read=False), clean["vision"].new_zeros(len(block.shapes))
        self._run(block, clean, zeros, CausalCall(self.causal, cache=cache, keeps=True, is_read=False))
        return Work(forward_flops=work.forward_flops)

    def scorers(self, source: str | None, sees: Sees | None) -> tuple[BlockCausalModel, BlockCausalModel]:
        if self.config.caption_dropout not in (0, type(self.config).model_fields["caption_dropout"].default):
            raise HalationError("a distilled model needs no guidance, so no caption is dropped; remove caption_dropout")
        config, sees = teacher_settings(self, source, sees)
        critic, teacher = (CausalWanModel(config, self.facts, self.tokenizer, self.precision) for _ in range(2))
        for model in (critic, teacher):
            model.sees, model.encoders, model._text, model.can_tokenize = sees, {}, self._text, self.can_tokenize
        teacher.is_frozen, teacher.stored = True, PublishedWeights(source, teacher)
        if config.lora.rank:
            critic.share_base_of(None if source else self)
            teacher.share_base_of(critic)
        return critic, teacher

    def check_clip(self, name: str, size: Size, frames: int) -> None:
        super().check_clip(name, size, 1)

    def _generate(self, asked: Generation) -> Generated:
        return Generated(torch.cat(list(BlockStream(self, asked)), dim=1), None, None, asked.fps)

    def _embedded(self, texts: Sequence[Sequence[Captioned]]) -> Tensor:
        """Return [B, prompts, keys, width]. A text that comes several times is read once."""
        distinct = {sample.caption: sample for each in texts for sample in each}
        keys, places = max(self._text_keys(*x) for x in distinct.values()), {x: at for at, x in enumerate(distinct)}
        embedded = self.embeddings["text"](list(distinct.values()), on_demand=self.is_sampling)[:, :keys]
        return embedded[to_device([[places[sample.caption] for sample in each] for each in texts], self.device)]

    def _is_noised(self, inputs: Inputs) -> Tensor:
        """Return a flag for each latent frame, [B,T]."""
        return inputs.loss_mask["vision"].view(len(inputs.shapes), inputs.shapes[0][1], -1)[:, :, 0]

    def _clips(self, inputs: Inputs, tokens: Tokens) -> Tensor:
        clips, channels = unpatchify(tokens["vision"], inputs.shapes[0], self.patch_size), inputs.condition.channels
        return clips if channels is None else torch.cat([clips, channels.to(clips.dtype)], dim=1)

    def _run(self, inputs: Inputs, tokens: Tokens, levels: Tensor, call: CausalCall) -> Any:
        text, switches, cuts, _, features = inputs.condition
        call = call._replace(switches=switches, cuts=cuts, sequence=self.sequence, is_text_cut=True)
        return self.run_network(self._clips(inputs, tokens), levels * TIMESTEPS, text, features, call=call).sample

    def _velocity(self, inputs: Inputs, output: Tensor) -> Tokens:
        return {"vision": self.sequence.sum(patchify(output.float(), self.patch_size))}

    def _clip_lengths(self, shape: torch.Size, keys: int, prompts: int) -> Lengths:
        frames, each = shape[1], math.prod(shape[2:]) // self.patch_size**2
        pairs = frames**2 if self.sees == "bidirectional" else self.causal.frame_pairs(0, frames)
        past = frames - self.causal.frames_per_block if self.sees == "teacher_forced" else 0
        context = past * each, self.causal.frame_pairs(0, past) * each**2
        timesteps = frames + bool(past)
        return Lengths(frames * each, timesteps, keys, self._picture_tokens, pairs * each**2, *context, prompts)

    def _block_work(self, block: Inputs, start: int, is_read: bool) -> Work:
        frames, tokens, keys = self.causal.frames_per_block, block.lengths["vision"][0], block.condition.text.shape[2]
        pairs = self.causal.frame_pairs(start, start + frames) * (tokens // frames) ** 2
        read = Lengths(tokens, frames, keys, self._picture_tokens, pairs)
        lengths = read if is_read else read._replace(tokens=0, timesteps=1, pairs=0, past=tokens, past_pairs=pairs)
        return self._work_of(lengths, len(block.shapes))
