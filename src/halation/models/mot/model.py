"""The OmniMoT as a denoiser."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from halation.data.batch import ROBOT_STATE, Batch, Clips, Cost, DataFacts, SampleShape
from halation.data.pixels import to_pixels
from halation.data.rng import SampleRNG
from halation.errors import HalationError
from halation.flops import Work
from halation.flops.omni_mot import Split, compute_omni_mot_work
from halation.geometry import Size
from halation.models.acting import ActingModel
from halation.models.flow import check_one_level
from halation.models.lora import add_lora, with_adapters
from halation.models.mot.architecture import choose_architecture
from halation.models.mot.config import DEFAULT_MIX, MoTConfig
from halation.models.mot.language_model import LanguageModel
from halation.models.mot.network import OmniMoT, auxiliary_losses
from halation.models.mot.pack import Pack, PackedSample
from halation.models.mot.published import Published
from halation.models.mot.samples import SampleEncoder, draw_task, possible_tasks
from halation.models.mot.text import Prompt
from halation.models.mot.tokens import PATCH, patch_grid
from halation.models.mot.weights import choose_trained, initial_weights
from halation.models.sampler import sample as run_sampler
from halation.models.tasks import ACTIONS_ONLY, TASKS, Task
from halation.models.text_conditioned import Generated, Generation, TextConditionedModel
from halation.models.tokens import Inputs, Prediction, Tokens
from halation.sections import suggest
from halation.tokenizer import WanTokenizer
from halation.transfers import to_device


class MoTModel(TextConditionedModel, ActingModel):
    patch_size = PATCH
    packs_one_shape = False
    # Routers and the time embedding compute in float32. The norms and the heads are too small to be worth rounding.
    keep_in_fp32 = (".gate.", "time_embedder", "norm", "proj_in", "proj_out", "modality_embed")
    tasks = tuple(name for name, task in TASKS.items() if task.given_frames != "ends")
    config: MoTConfig
    network: OmniMoT

    def __init__(self, config: MoTConfig, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> None:
        published = Published(config.pretrained, config.revision) if config.pretrained else None
        start = published or (LanguageModel(config.language_model) if config.language_model else None)
        encoder = SampleEncoder(config, facts, published, tokenizer.device)
        shape = choose_architecture(config, facts, encoder, start, tokenizer.latent_ch)
        with torch.device("meta"):
            super().__init__(config, facts, tokenizer, precision, OmniMoT(shape, config.embodiment, config.freeze_und))
        self.shape, self.encoder, self.condition_dropout = shape, encoder, config.caption_dropout
        self.attention_heads, self.has_experts = shape.num_attention_heads, bool(shape.num_experts)
        self.token_budget, self.needs_prompt = config.token_budget, not facts.action_mean
        self.sound_format = encoder.sound.format if encoder.sound else None
        self.pipeline, self._start = published.pipeline if published else None, start
        # The losses of the text and of the experts are each sample's own, so they need its own text.
        self._shares_text = bool(facts.robot) and not (shape.predict_text_tokens or self.has_experts)
        self.robot = encoder.robot.robot
        self._trained = choose_trained(self.network, config, start)
        full = config.activation_checkpointing.mode == "full"
        self._work = partial(compute_omni_mot_work, shape, self._trained, recompute_blocks=full)

    def add_adapters(self) -> None:
        if layers := [f"blocks.{block}.{name}" for block, names in self._trained.adapted.items() for name in names]:
            add_lora(self.network, self.config.lora, sorted(layers))
            self.network.train_heads(self._trained.heads, True)

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        weights = initial_weights(self.shape, seed, self._start)
        return with_adapters(self.network, weights, seed) if self._trained.rank else weights

    def vocabulary(self) -> dict[str, int] | None:
        return self.encoder.text.vocabulary

    def expect_prompt(self, name: str, prompt: str) -> None:
        facts = self.facts
        self.encoder.text_ids(name, Prompt(prompt, facts.size, facts.frames, facts.fps, has_actions=False))

    def check_clip(self, name: str, size: Size, frames: int) -> None:
        self.tokenizer.check_size(size, f"the size of {name}")  # A side of an odd length is padded.

    def cost(self, sample: SampleShape) -> Cost:
        """Return the most that any task and caption dropout can make of the sample."""
        name, size, frames, fps = sample.name, sample.size, sample.frames, sample.fps
        self.check_clip(name, size, frames)
        if sample.action_steps:
            self.encoder.check_action_dim(name)
        tasks = possible_tasks(self.config.tasks, name, frames, sample.action_steps > 0)
        kinds = [TASKS[task] for task in tasks]
        prompts = {self._prompt(text, size, frames, fps, kind) for text in (sample.caption, None) for kind in kinds}
        text = max(len(self.encoder.text_ids(name, prompt)) for prompt in prompts)
        steps = sample.action_steps if any(kind.actions != "none" for kind in kinds) else 0
        counts = self._token_counts(size, frames, fps, steps, sample.has_sound)
        work = self._work([Split(text, sum(counts.values()))], counts)
        if self.token_budget and work.tokens > self.token_budget:
            shares = ", ".join(f"{count} {kind}" for kind, count in {"text": text, **counts}.items() if count)
            raise HalationError(
                f"{name} has {work.tokens} tokens ({shares}), and model.token_budget is {self.token_budget}; "
                "raise the budget, or lower data.size or data.frames"
            )
        return Cost(work.tokens, work.forward_flops + work.backward_flops, self._noise_length(counts))

    def noise_lengths(self, batch: Batch, latents: Clips) -> list[int]:
        lengths = []
        for clip, fps, actions, sound in zip(latents, batch["fps"], batch["actions"], batch["sounds"], strict=True):
            steps = len(actions) if actions is not None and self.shape.action_gen else 0
            counts = self._token_counts(*self._extent(clip.shape), fps, steps, self.is_sampling or sound is not None)
            lengths.append(self._noise_length(counts))
        return lengths

    def prepare(self, batch: Batch, latents: Clips, rng: SampleRNG) -> Inputs:
        samples = [self.packed_sample(batch, place, clip, rng.dropped[place]) for place, clip in enumerate(latents)]
        seen = self.encoder.robot.seen_latents
        shapes = [(clip[:, :seen] if x.observed else clip).shape for x, clip in zip(samples, latents, strict=True)]
        if self.is_sampling and all(sample.observed for sample in samples):
            pack, samples = self._after_observation(samples)
        else:
            pack = Pack(samples, self.shape, self.sequence, self.device, self._shares_text)
        lengths = {name: [len(s.parts[name].values) if name in s.parts else 0 for s in samples] for name in pack.values}
        by_size = [self.config.shift_at(self._extent(each)[0]) for each in shapes]
        # The sampler's clips have one size, and its solver needs their shift on the host.
        shifts = by_size[0] if self.is_sampling else to_device(by_size, self.device, torch.float32)
        weights = {"action": self.config.action_weight, "balance": self.config.balance_weight}
        weights |= {"vision": 1, "sound": 1, "text": 1}
        return Inputs(dict(pack.values), dict(pack.loss_mask), lengths, shapes, pack, shifts, weights, pack.counted)

    def _after_observation(self, samples: list[PackedSample]) -> tuple[Pack, list[PackedSample]]:
        """Return the actions alone, with the keys of the text and the observation, which no step changes."""
        observations, actions = zip(*(sample.divided() for sample in samples), strict=True)
        seen = Pack(observations, self.shape, self.sequence, self.device, stage="observation")
        pack = Pack(actions, self.shape, self.sequence, self.device, stage="actions")
        pack.text_keys = self.run_network(seen, seen.values, torch.zeros(len(samples), device=self.device)).text_keys
        return pack, list(actions)

    def noise(self, inputs: Inputs, rng: SampleRNG) -> Tokens:
        """The modalities take a sample's first values in turn, in the shape of their tokens."""
        widths, by_sample = self.shape.features, []
        for place in range(len(inputs.shapes)):
            sizes = [inputs.lengths[name][place] * width for name, width in widths.items()]
            by_sample.append(rng.noise_of(place, [sum(sizes)]).split(sizes))
        by_modality = zip(widths.items(), zip(*by_sample, strict=True), strict=True)
        return {name: torch.cat(pieces).view(-1, width) for (name, width), pieces in by_modality}

    def predict(self, inputs: Inputs, noisy: Tokens, sigma: Tensor) -> Prediction:
        check_one_level(sigma, "an OmniMoT")
        pack: Pack = inputs.condition
        output = self.run_network(pack, noisy, sigma, pack.text_keys)
        velocity = {
            name: self.sequence.gather(output.velocities[name], own, len(noisy[name])) for name, own in pack.own.items()
        }
        if self.is_sampling:
            pack.text_keys = output.text_keys  # The text attends only to itself, so its keys serve every step.
            return Prediction(velocity, Work())
        splits = list(map(Split, pack.layout.und_lengths, pack.layout.gen_lengths))
        counts = {name: sum(inputs.lengths.get(name, ())) for name in ("vision", "action", "sound")}
        extras = {  # cosmos-framework's callbacks read these.
            **{f"{name}_token_length": n for name, n in {"und": sum(pack.layout.und_lengths), **counts}.items()},
            "split_lens": [length for split in splits for length in split],
            "attn_modes": ["causal", "full"] * len(splits),
            "vae_pixel_shapes": [(frames, *size[::-1]) for size, frames in map(self._extent, inputs.shapes)],
        }
        losses = auxiliary_losses(output, pack, self.config.freeze_und)
        return Prediction(velocity, self._work(splits, counts, gen_pairs=pack.layout.gen_pairs), losses, extras)

    def check_task(self, task: str) -> None:
        if task not in TASKS:
            raise HalationError(f"{task} is not a task; {suggest(task, self.tasks)}")
        super().check_task(task)
        if TASKS[task].actions != "none" and not self.facts.action_mean:
            raise HalationError(f"{task} needs a model that was trained on data with actions, and this one was not")
        needs = self.config.data_needs()
        if task == ACTIONS_ONLY and not needs.policy:
            raise HalationError(f"this model was not trained on {task}; use the task policy")
        if task != ACTIONS_ONLY and not needs.future:
            raise HalationError(f"this model was trained on {ACTIONS_ONLY} alone, and makes no pictures or video")

    @property
    def is_policy(self) -> bool:
        mix = self.config.tasks or DEFAULT_MIX
        return bool(self.facts.action_mean and self.robot.chunk and (mix.get("policy") or mix.get(ACTIONS_ONLY)))

    def act(self, instruction: str, pictures: np.ndarray, state: np.ndarray, num_steps: int, seed: int) -> np.ndarray:
        """A model that was trained only with video denoises that too, but does not decode it."""
        asked = self.resolve(
            ACTIONS_ONLY if self.config.data_needs().policy else "policy",
            instruction,
            pixels=to_pixels(to_device(pictures, self.device)),
            state=torch.tensor(state) if state.size else None,
            num_steps=num_steps,
            cfg_scale=1,
            seed=seed,
        )
        with torch.no_grad():
            return self._only_actions(asked).numpy(force=True)

    def _only_actions(self, asked: Generation) -> Tensor:
        return self._actions(run_sampler(self, *self.request_batch(asked), asked.recipe), asked)

    def _actions(self, made: Tokens, asked: Generation) -> Tensor:
        assert asked.actions is not None
        return self.encoder.robot.decode(made["action"][-len(asked.actions) :], asked.state)

    def _generate(self, asked: Generation) -> Generated:
        task, mix, sound = TASKS[asked.task], self.config.tasks, self.encoder.sound if asked.frames > 1 else None
        is_of_clips = asked.task != "text_to_image" and task.has_video
        if is_of_clips and (self.facts.frames == 1 or (mix and not mix.get(asked.task))):
            self.warn_once(f"This model was not trained on {asked.task}, so expect little of the result.")
        if asked.recipe.cfg_scale != 1 and not (asked.recipe.negative_prompt or self.condition_dropout):
            self.warn_once("model.caption_dropout is 0, so the empty prompt is untrained; only a scale of 1 is sound.")
        if not task.has_video:
            return Generated(None, self._only_actions(asked), None, asked.fps)
        latents, made = self._denoise(asked)
        return Generated(
            None if task.given_frames == "all" else self._decoded(latents, asked),
            self._actions(made, asked) if task.actions == "generated" else None,
            sound.decode(made["sound"])[:, : sound.samples(asked.frames, asked.fps)] if sound else None,
            asked.fps,
            sound.format.rate if sound else 0,
        )

    def packed_sample(self, batch: Batch, index: int, latents: Tensor, is_dropped: bool) -> PackedSample:
        """Return a sample's tokens for its task, which in training its seed picks."""
        name, fps, actions = batch["names"][index], batch["fps"][index], batch["actions"][index]
        (size, frames), sounds = self._extent(latents.shape), self.encoder.sound
        actions = actions if actions is not None and len(actions) else None
        if self.is_sampling:
            task = TASKS[batch["tasks"][index]]
            sound = latents.new_zeros(sounds.length(frames, fps), sounds.features) if sounds and frames > 1 else None
        else:
            possible = possible_tasks(self.config.tasks, name, frames, actions is not None)
            task = TASKS[draw_task(possible, batch["seeds"][index])]
            sound = self.encoder.encode_sound(name, batch["sounds"][index], frames, fps)
        caption = None if is_dropped else batch["captions"][index]
        is_negative = "negated" in batch and batch["negated"][index]
        prompt = self._prompt(caption, size, frames, fps, task)._replace(is_negative=is_negative)
        text = self.encoder.text_ids("the negative prompt" if is_negative else name, prompt)
        states = batch.get("extras", {}).get(ROBOT_STATE)
        state = states[index] if states else None
        parts = self.encoder.parts(name, task, latents, fps, actions, sound, state, pads=not self.is_sampling)
        observed = 0 if task.has_video else len(parts["vision"].values) + self.encoder.robot.state_rows
        return PackedSample(text, parts, observed)

    def _prompt(self, caption: str | None, size: Size, frames: int, fps: float, task: Task) -> Prompt:
        """The prompt of actions alone names their whole window, however much of it has been read."""
        frames = frames if task.has_video else self.robot.frames
        return Prompt(caption, size, frames, fps, task.actions != "none")

    def _token_counts(self, size: Size, frames: int, fps: float, action_steps: int, has_sound: bool) -> dict[str, int]:
        sound = self.encoder.sound
        return {
            "vision": math.prod(patch_grid(*self.tokenizer.latent_grid(size, frames))),
            "action": self.encoder.robot.rows(action_steps),
            "sound": sound.length(frames, fps) if sound and has_sound and frames > 1 else 0,
        }

    def _noise_length(self, counts: Mapping[str, int]) -> int:
        return sum(counts[name] * features for name, features in self.shape.features.items())

    def _extent(self, latents: Sequence[int]) -> tuple[Size, int]:
        """Return the size and the frames of the pixels, for latents of the shape C,T,H,W."""
        (_, frames, height, width), factor = latents, self.tokenizer.spatial_compression_factor
        return Size(width * factor, height * factor), self.tokenizer.get_pixel_num_frames(frames)
