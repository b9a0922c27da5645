"""Sampling from a model that takes text."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halation.data.batch import ROBOT_STATE, Batch, Cost, SampleShape, stand_in_batch
from halation.data.pixels import to_frames
from halation.data.rng import SampleRNG
from halation.errors import HalationError, Solver, check_sampler
from halation.geometry import Size
from halation.media import write_mp4
from halation.models.conditions import Captioned
from halation.models.denoiser import Denoiser
from halation.models.parking import making_room
from halation.models.recipe import Recipe
from halation.models.sampler import sample
from halation.models.tasks import TASKS, check_inputs, given_frames, resolve_actions, resolve_clip, resolve_state
from halation.models.tokens import Tokens, unpatchify

_PLAIN_RECIPE = Recipe(35, 1.5, "", solver="euler")  # for a model without one of its own
_BYTES_PER_PIXEL = 3 * (2 + 4)  # in bfloat16, and again in float32


class Generated(NamedTuple):
    """One sample. What its task does not generate is None."""

    pixels: Tensor | None  # [3,T,H,W] in [-1, 1]
    actions: Tensor | None  # [steps, D] in the data's units
    sound: Tensor | None  # [channels, samples]
    fps: float  # 0 for a picture
    sound_rate: int = 0  # Hz

    def write_video(self, path: Path) -> None:
        assert self.pixels is not None
        sound = None if self.sound is None else self.sound.cpu().numpy()
        write_mp4(path, to_frames(self.pixels), self.fps, sound, self.sound_rate)


class Generation(NamedTuple):
    """A call of `generate`, checked and with nothing left open."""

    task: str
    prompt: str
    size: Size
    frames: int
    fps: float
    pixels: Tensor | None  # the frames that the task is given
    actions: Tensor | None
    recipe: Recipe
    seed: int
    state: Tensor | None = None  # a robot's, [history, S]


class TextConditionedModel(Denoiser):
    tasks: tuple[str, ...] = ("text_to_image", "text_to_video")
    needs_prompt = True

    def captions(self, batch: Batch, rng: SampleRNG) -> list[str]:
        """Return the captions, with an empty one for each dropped sample."""
        return ["" if dropped else caption for caption, dropped in zip(batch["captions"], rng.dropped, strict=True)]

    def embed(self, encoder: str, batch: Batch, rng: SampleRNG) -> Tensor:
        """Return what one of `encoders` makes of the captions, [B, tokens, width]."""
        samples = list(map(Captioned, batch["names"], self.captions(batch, rng)))
        return self.embeddings[encoder](samples, on_demand=self.is_sampling)

    def expect_prompt(self, name: str, prompt: str) -> None:
        """Announce a prompt that will be sampled, so that it is checked now and embedded along with the others."""
        self._expect(Captioned(name, prompt))
        if self.recipe:
            self._expect(Captioned("the model's own negative prompt", self.recipe.negative_prompt))

    def _expect(self, sample: Captioned) -> None:
        for embeddings in self.embeddings.values():
            for text in self.texts_of(*sample):
                embeddings.expect(Captioned(sample.name, text))

    def embed_expected(self) -> None:
        """Embed the announced prompts that need an encoder, for which the weights leave the device if they must."""
        for embeddings in self.embeddings.values():
            if embeddings.needs_encoder():
                with making_room(self, 0 if next(self.parameters()).is_meta else embeddings.encoder.weight_bytes()):
                    embeddings.hold_expected()

    def cost(self, sample: SampleShape) -> Cost:
        for encoder in self.encoders.values():
            for text in self.texts_of(sample.name, sample.caption):
                encoder.key(Captioned(sample.name, text))
        return super().cost(sample)

    def generate(self, task: str, prompt: str = "", **options: Any) -> Generated:
        """Make one sample, with the keywords of `resolve`. Every rank of a sharded model must make the same call."""
        asked = self.resolve(task, prompt, **options)
        with self.evaluating():
            return self._generate(asked)

    def resolve(
        self,
        task: str,
        prompt: str = "",
        *,
        size: Size | None = None,
        frames: int | None = None,
        fps: float | None = None,
        pixels: Tensor | None = None,
        last_frame: Tensor | None = None,
        actions: Tensor | None = None,
        state: Tensor | None = None,
        num_steps: int | None = None,
        cfg_scale: float | None = None,
        negative_prompt: str | None = None,
        solver: Solver | None = None,
        seed: int = 0,
    ) -> Generation:
        """Check a call of `generate`, fill in its defaults and announce its prompts. None of that needs the weights.

        A task takes the frames that it is given from `pixels`, [3,T,H,W], unless `last_frame`, [3,1,H,W], names one.
        """
        check_sampler(num_steps, cfg_scale, seed, solver, negative_prompt)
        self.check_task(task)
        if TASKS[task].given_frames == "ends" and last_frame is None and pixels is not None and pixels.ndim == 4:
            last_frame = pixels[:, -1:] if pixels.shape[1] > 1 else None
        check_inputs(task, pixels, last_frame, actions)
        if pixels is not None and TASKS[task].given_frames != "all":
            pixels = given_frames(task, pixels, self.facts)
            pixels = pixels if last_frame is None else torch.cat([pixels, last_frame.to(pixels)], 1)
        clip = resolve_clip(task, size, frames, fps, pixels, self.facts)
        self.check_clip("the clip", *clip[:2])
        actions = resolve_actions(task, actions, *clip[1:], self.facts)
        chosen: dict[str, Any] = {"num_steps": num_steps, "negative_prompt": negative_prompt, "solver": solver}
        chosen |= dict.fromkeys(("cfg_scale", "low_noise_cfg_scale"), cfg_scale)
        changes = {name: value for name, value in chosen.items() if value is not None}
        recipe = (self.recipe or _PLAIN_RECIPE)._replace(**changes)
        self._expect(Captioned("the prompt", prompt))
        if recipe.cfg_scale != 1:
            self._expect(Captioned("the negative prompt", recipe.negative_prompt))
        return Generation(task, prompt, *clip, pixels, actions, recipe, seed, resolve_state(task, state, self.facts))

    def check_task(self, task: str) -> None:
        if task not in self.tasks:
            lacks_frames = task == "image_to_video" and self.tasks == TextConditionedModel.tasks
            why = ", which takes text alone" if lacks_frames else ""
            raise HalationError(f"{task} is not a task of this model{why}; use one of {', '.join(self.tasks)}")

    def _generate(self, asked: Generation) -> Generated:
        return Generated(self._decoded(self._denoise(asked)[0], asked), None, None, asked.fps)

    def _decoded(self, latents: Tensor, asked: Generation) -> Tensor:
        with making_room(self, self.tokenizer_bytes(asked, decoding=True)):
            return self.decode(latents)[0]

    def tokenizer_bytes(self, asked: Generation, decoding: bool) -> int:
        """On a whole clip, the tokenizer may need more of the device than a training step does."""
        peak = self.tokenizer.choose_sizes(asked.size, asked.frames, decoding=decoding).peak_bytes
        return peak + _BYTES_PER_PIXEL * math.prod(asked.size) * asked.frames

    def _denoise(self, asked: Generation) -> tuple[Tensor, Tokens]:
        """Return the finished latents, [1,C,T,H,W], and the tokens of every modality."""
        batch, latents = self.request_batch(asked)
        room = self.tokenizer_bytes(asked, decoding=False) if self.end_frames else 0
        made = sample(self, batch, latents, asked.recipe, room)
        return unpatchify(made["vision"], latents.shape[1:], self.patch_size), made

    def request_batch(self, asked: Generation) -> tuple[Batch, Tensor]:
        """Return a batch of the one sample, and its latents, which are zero where no frame is given."""
        shape = (self.tokenizer.latent_ch, *self.tokenizer.latent_grid(asked.size, asked.frames))
        latents = torch.zeros(1, *shape, device=self.device)
        batch = stand_in_batch([asked.seed], self.device, asked.fps)
        if asked.pixels is not None and self.end_frames:
            batch["end_frames"] = [asked.pixels]
        elif asked.pixels is not None:
            given = self.tokenizer.encode(asked.pixels[None])
            latents[:, :, : given.shape[2]] = given
        batch["names"], batch["captions"] = ["the prompt"], [asked.prompt]
        batch["actions"], batch["tasks"] = [asked.actions], [asked.task]
        if asked.state is not None:
            batch["extras"] = {ROBOT_STATE: [asked.state]}
        return batch, latents
