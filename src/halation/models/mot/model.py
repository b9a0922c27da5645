"""Training and sampling an OmniMoT by rectified flow."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from halation.data.batch import Batch, Clips, Cost, DataFacts, SampleShape
from halation.errors import HalationError
from halation.flops import Work
from halation.flops.omni_mot import Split, compute_omni_mot_work
from halation.flops.omni_mot_lora import compute_adapted_omni_mot_work
from halation.geometry import Size
from halation.models import flow
from halation.models.base import StepOutput
from halation.models.lora import with_adapters
from halation.models.mot import sampling
from halation.models.mot.adapters import adapt
from halation.models.mot.architecture import choose_architecture
from halation.models.mot.config import MoTConfig
from halation.models.mot.language_model import LanguageModel
from halation.models.mot.loss import sample_losses
from halation.models.mot.mix import draw_task, possible_tasks
from halation.models.mot.network import OmniMoT
from halation.models.mot.pack import Pack, Sample
from halation.models.mot.published import Published
from halation.models.mot.samples import SampleEncoder
from halation.models.mot.text import Prompt
from halation.models.mot.tokens import Tokens, patch_grid, unpatchify
from halation.models.mot.weights import initial_weights
from halation.models.tasks import TASKS
from halation.models.text_model import Generated, Generation, TextModel
from halation.parallel.sequence import SequenceGroup
from halation.sections import suggest
from halation.tokenizer import WanTokenizer
from halation.transfers import to_device

log = logging.getLogger(__name__)


class MoTStepOutput(StepOutput):
    """With the keys that cosmos-framework's callbacks read."""

    und_token_length: int
    vision_token_length: int
    action_token_length: int
    sound_token_length: int
    split_lens: list[int]  # und, gen, und, gen, ...
    attn_modes: list[str]
    vae_pixel_shapes: list[tuple[int, int, int]]  # T, H, W


class MoTModel(TextModel):
    """Its network starts on the meta device."""

    wide_weights = (".gate.weight",)  # the routers

    def __init__(self, config: MoTConfig, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> None:
        published = Published(config.pretrained) if config.pretrained else None
        start = published or (LanguageModel(config.language_model) if config.language_model else None)
        encoder = SampleEncoder(config, facts, published, tokenizer.device)
        shape = choose_architecture(config, facts, encoder, start, tokenizer.latent_ch)
        with torch.device("meta"):
            network = OmniMoT(shape, config.embodiment, config.freeze_und)
        super().__init__(network, tokenizer, precision)
        self.config, self.facts, self.shape, self.encoder = config, facts, shape, encoder
        self.token_budget, self.needs_captions = config.token_budget, not facts.action_mean
        self.sound_format = encoder.sound.format if encoder.sound else None
        self.pipeline, self._start = published.pipeline if published else None, start
        self._adapted = adapt(network, config, start, precision) if start and config.lora.rank else None
        self._warnings: set[str] = set()

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        weights = initial_weights(self.shape, seed, self._start)
        return with_adapters(self.network, weights, seed) if self._adapted else weights

    @property
    def vocabulary(self) -> dict[str, int] | None:
        return self.encoder.text.vocabulary

    def expect_prompt(self, name: str, prompt: str) -> None:
        facts = self.facts
        self.encoder.text_ids(name, Prompt(prompt, facts.size, facts.frames, facts.fps, has_actions=False))

    @property
    def attention_heads(self) -> int:
        return self.shape.num_attention_heads

    def cost(self, sample: SampleShape) -> Cost:
        """The most that any task and caption dropout can make of the sample."""
        name, size, frames, fps = sample.name, sample.size, sample.frames, sample.fps
        self.tokenizer.check_size(size, f"the size of {name}")
        if sample.action_steps:
            self.encoder.check_action_dim(name)
        tasks = possible_tasks(self.config.tasks, name, frames, sample.action_steps > 0)
        forms = {TASKS[task].actions != "none" for task in tasks}
        prompts = (Prompt(caption, size, frames, fps, form) for caption in (sample.caption, None) for form in forms)
        text = max(len(self.encoder.text_ids(name, prompt)) for prompt in prompts)
        counts = self._token_counts(size, frames, fps, sample.action_steps if any(forms) else 0, sample.has_sound)
        work = self._work([Split(text, sum(counts.values()))], counts)
        if self.token_budget and work.tokens > self.token_budget:
            shares = ", ".join(f"{count} {kind}" for kind, count in {"text": text, **counts}.items() if count)
            raise HalationError(
                f"{name} has {work.tokens} tokens ({shares}), and model.token_budget is {self.token_budget}; "
                "raise the budget, or lower data.size or data.frames"
            )
        return Cost(work.tokens, work.forward_flops + work.backward_flops, self._noise_length(counts))

    def training_step(self, batch: Batch, latents: Clips) -> MoTStepOutput:
        samples, sigma, noises = self.draw_samples(batch, latents)
        pack = Pack(samples, self.shape, self.sequence, self.device)
        noisy, targets = {}, {}
        for name, clean in pack.values.items():
            noise = pack.gather(name, (each[name] for each in noises if name in each))
            mixed, targets[name] = flow.add_noise(clean, noise, sigma[pack.gen.samples[pack.rows[name]]])
            noisy[name] = mixed.where(pack.unknown[name], clean)
        losses, terms = sample_losses(self.run_network(pack, noisy, sigma), targets, pack, self.config)

        splits = list(map(Split, pack.layout.und_lengths, pack.layout.gen_lengths))
        counts = {
            name: sum(len(sample.parts[name].values) for sample in samples if name in sample.parts)
            for name in ("vision", "action", "sound")
        }
        return MoTStepOutput(
            sample_losses=losses,
            sigma=sigma,
            work=self._work(splits, counts),
            metrics={f"loss_{name}": values for name, values in terms.items()},
            und_token_length=sum(pack.layout.und_lengths),
            vision_token_length=counts["vision"],
            action_token_length=counts["action"],
            sound_token_length=counts["sound"],
            split_lens=[length for split in splits for length in split],
            attn_modes=["causal", "full"] * len(splits),
            vae_pixel_shapes=[self._pixel_shape(clip) for clip in latents],
        )

    def check_task(self, task: str) -> None:
        if task not in TASKS:
            raise HalationError(f"{task} is not a task; {suggest(task, TASKS)}")
        if TASKS[task].actions != "none" and not self.facts.action_mean:
            raise HalationError(f"{task} needs a model that was trained on data with actions, and this one was not")

    def _generate(self, asked: Generation) -> Generated:
        """By one network call a step, guidance included."""
        task, prompt, size, frames, fps, pixels, actions, num_steps, cfg_scale, seed = asked
        kind, tokenizer, sound = TASKS[task], self.tokenizer, self.encoder.sound if frames > 1 else None
        tokenizer.check_size(size, "the size")
        actions = sampling.resolve_actions(task, actions, frames, fps, self.facts)
        self._warn_if_untrained(task, cfg_scale)
        captions = [prompt] if cfg_scale == 1 else [prompt, None]
        texts = [self.encoder.text_ids(task, Prompt(each, size, frames, fps, actions is not None)) for each in captions]
        latents = torch.zeros(tokenizer.latent_ch, *tokenizer.latent_grid(size, frames), device=self.device)
        if pixels is not None:
            given = tokenizer.encode(pixels[None])[0]
            latents[:, : given.shape[1]] = given
        blank = latents.new_zeros(sound.length(frames, fps), sound.features) if sound else None
        parts = self.encoder.parts(task, kind, latents, fps, actions, blank)
        pack = Pack([Sample(text, parts) for text in texts], self.shape, SequenceGroup(), self.device)
        values = flow.starting_noise([seed], [sum(part.values.numel() for part in parts.values())], self.device)[0]
        noise = _by_modality(values, parts)
        made = sampling.denoise(self.run_network, pack, parts, noise, num_steps, self.config.shift_at(size), cfg_scale)
        clip = unpatchify(made["vision"], latents.shape)[None]
        return Generated(
            None if kind.given_frames == "all" else self.decode(clip)[0],
            self.encoder.decode_actions(made["action"]) if kind.actions == "generated" else None,
            sound.decode(made["sound"])[:, : sound.samples(frames, fps)] if sound else None,
            fps,
            sound.format.rate if sound else 0,
        )

    def _warn_if_untrained(self, task: str, cfg_scale: float) -> None:
        mix, found = self.config.tasks, set()
        if task != "text_to_image" and (self.facts.frames == 1 or (mix and not mix.get(task))):
            found.add(f"This model was not trained on {task}, so expect little of the result.")
        if cfg_scale != 1 and not self.config.caption_dropout:
            found.add("model.caption_dropout is 0, so the empty prompt is untrained and only a scale of 1 is sound.")
        for warning in sorted(found - self._warnings):
            log.warning(warning)
        self._warnings |= found

    def draw_samples(self, batch: Batch, latents: Clips) -> tuple[list[Sample], Tensor, list[dict[str, Tensor]]]:
        """The samples in the tasks that their seeds pick, their noise levels, and their noise by modality."""
        clips, sizes, lengths = list(latents), [], []
        for clip, fps, actions, sound in zip(clips, batch["fps"], batch["actions"], batch["sounds"], strict=True):
            frames, height, width = self._pixel_shape(clip)
            sizes.append(size := Size(width, height))
            steps = len(actions) if actions is not None and self.shape.action_gen else 0
            lengths.append(self._noise_length(self._token_counts(size, frames, fps, steps, sound is not None)))
        draws = self.draws(batch, lengths)
        dropout = self.config.caption_dropout if self.training else 0
        samples = [
            self._sample(batch, place, clip, draws.chances[place][0] < dropout) for place, clip in enumerate(clips)
        ]
        shifts = to_device([self.config.shift_at(size) for size in sizes], self.device, torch.float32)
        noises = [
            _by_modality(draws.noise_of(place, [lengths[place]]), each.parts) for place, each in enumerate(samples)
        ]
        return samples, flow.logit_normal_sigma(draws.levels, shifts), noises

    def _sample(self, batch: Batch, index: int, latents: Tensor, is_dropped: bool) -> Sample:
        name, seed, fps = batch["names"][index], batch["seeds"][index], batch["fps"][index]
        actions = batch["actions"][index]
        frames, height, width = self._pixel_shape(latents)
        actions = actions if actions is not None and len(actions) else None
        task = TASKS[draw_task(possible_tasks(self.config.tasks, name, frames, actions is not None), seed)]
        caption = None if is_dropped else batch["captions"][index]
        text = self.encoder.text_ids(name, Prompt(caption, Size(width, height), frames, fps, task.actions != "none"))
        sound = self.encoder.encode_sound(name, batch["sounds"][index], frames, fps)
        return Sample(text, self.encoder.parts(name, task, latents, fps, actions, sound))

    def _token_counts(self, size: Size, frames: int, fps: float, action_steps: int, has_sound: bool) -> dict[str, int]:
        sound = self.encoder.sound
        return {
            "vision": math.prod(patch_grid(*self.tokenizer.latent_grid(size, frames))),
            "action": action_steps,
            "sound": sound.length(frames, fps) if sound and has_sound and frames > 1 else 0,
        }

    def _noise_length(self, counts: Mapping[str, int]) -> int:
        return sum(counts[name] * features for name, features in self.shape.features.items())

    def _pixel_shape(self, latents: Tensor) -> tuple[int, int, int]:
        (_, frames, height, width), factor = latents.shape, self.tokenizer.spatial_compression_factor
        return self.tokenizer.get_pixel_num_frames(frames), height * factor, width * factor

    def _work(self, splits: Sequence[Split], counts: Mapping[str, int]) -> Work:
        tokens = (counts["vision"], counts["action"], counts["sound"])
        recompute = self.config.activation_checkpointing.mode == "full"
        if self._adapted:
            return compute_adapted_omni_mot_work(self.shape, self._adapted, splits, *tokens, recompute)
        return compute_omni_mot_work(self.shape, splits, *tokens, self.config.freeze_und, recompute)


def _by_modality(noise: Tensor, parts: Mapping[str, Tokens]) -> dict[str, Tensor]:
    """The parts take the first values in turn. A task that has no use for the sample's actions leaves some over."""
    lengths = [part.values.numel() for part in parts.values()]
    pieces = noise[: sum(lengths)].split(lengths)
    return {name: piece.view(part.values.shape) for (name, part), piece in zip(parts.items(), pieces, strict=True)}
