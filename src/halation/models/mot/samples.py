"""From a clip with its caption, actions and sound to the tokens of one task, with the checks on the way."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halation.data.batch import DataFacts
from halation.errors import CaptionTooLong, HalationError
from halation.models.mot.config import DEFAULT_MIX, MoTConfig
from halation.models.mot.published import Published
from halation.models.mot.robot_tokens import RobotEncoder
from halation.models.mot.sound import CosmosAudio, LogMel, SoundTokenizer
from halation.models.mot.text import ByteTokenizer, PretrainedTokenizer, Prompt
from halation.models.mot.tokens import BASE_FPS, Part, sound_tokens, vision_tokens
from halation.models.tasks import ACTIONS_ONLY, TASKS, Task
from halation.pretrained.pipeline import KEY
from halation.transfers import to_device

_ACTION_DIM = 32


class SampleEncoder:
    """In each method, `name` is what an error calls the sample."""

    def __init__(self, config: MoTConfig, facts: DataFacts, published: Published | None, device: torch.device) -> None:
        _check_data(config, facts)
        self._config, self._facts, self._device = config, facts, device
        self.text = _text(config.text_source, published)
        self.sound = _sound(config.sound.tokenizer, published, device) if config.sound.enabled else None
        self._base_fps = published.options.base_fps if published else BASE_FPS
        self._fixed_action_dim = published.heads.get("action") if published else None
        self.action_dim = self._fixed_action_dim or config.action_dim or _ACTION_DIM
        if config.action_dim not in (None, self.action_dim):
            raise HalationError(
                f"model.action_dim is {config.action_dim}, but {config.pretrained} has {self.action_dim}; remove it"
            )
        self.robot = RobotEncoder(facts, self.action_dim, self._base_fps, device)

    def text_ids(self, name: str, prompt: Prompt) -> tuple[int, ...]:
        ids = self.text.encode(prompt)
        if len(ids) > self._config.max_text_tokens:
            raise CaptionTooLong(
                f"{name}: the caption makes a prompt of {len(ids)} tokens, and model.max_text_tokens is "
                f"{self._config.max_text_tokens}; shorten the caption or raise the limit"
            )
        return ids

    def check_action_dim(self, name: str) -> None:
        if (columns := self.robot.features) > self.action_dim:
            remedy = "" if self._fixed_action_dim else f", or raise it to {columns}"
            counting = ", with two for an angle" * (columns > len(self._facts.action_mean))
            raise HalationError(
                f"{name}: the actions have {columns} columns{counting}, and model.action_dim is {self.action_dim}; "
                f"choose fewer columns{remedy}"
            )

    def parts(
        self,
        name: str,
        task: Task,
        latents: Tensor,
        fps: float,
        actions: Tensor | None,
        sound: Tensor | None,
        state: Tensor | None = None,
        pads: bool = False,
    ) -> dict[str, Part]:
        """Make tokens of latents [C,T,H,W], of actions and state in the data's units, and of encoded sound."""
        first = 1 if task.actions == "none" else self.robot.seen_latents
        given_frames = {"none": 0, "all": latents.shape[1]}.get(task.given_frames, first)
        latents = latents if task.has_video else latents[:, :given_frames]
        parts = {"vision": vision_tokens(latents.to(self._device), fps, given_frames, self._base_fps)}
        if self.sound and sound is not None and task.has_video:
            parts["sound"] = sound_tokens(sound, self.sound.fps, self._base_fps)
        if actions is not None:  # They are checked whether or not this task reads them.
            self.check_action_dim(name)
            self.robot.check(name, actions)
        if actions is not None and pads:
            parts["vision"] = self.robot.within_episode(parts["vision"], latents.shape, len(actions))
        if actions is not None and task.actions != "none":
            parts |= self.robot.with_actions(name, task, parts["vision"], latents.shape, actions, state, pads)
        return parts

    def encode_sound(self, name: str, wave: Tensor | None, frames: int, fps: float) -> Tensor | None:
        if self.sound is None or wave is None or frames == 1:
            return None
        if not wave.isfinite().all():
            raise HalationError(f"{name}: its sound is not finite; mend the file or leave it out")
        # The last token is filled with silence.
        padded = F.pad(wave, (0, self.sound.length(frames, fps) * self.sound.hop - wave.shape[1]))
        with torch.no_grad():
            return self.sound.encode(to_device(padded, self._device))


def possible_tasks(mix: Mapping[str, float] | None, name: str, frames: int, has_actions: bool) -> dict[str, float]:
    """Return the part of the mix that the sample `name` can give, in an order that the config cannot change."""
    mix = mix or DEFAULT_MIX
    if frames == 1 and not (has_actions and mix.get(ACTIONS_ONLY)):
        return {"text_to_image": 1}
    possible = {task: mix[task] for task in TASKS if mix.get(task) and (has_actions or TASKS[task].actions == "none")}
    if not possible:
        raise HalationError(
            f"{name} has no actions, and every task in model.tasks needs them; add text_to_video or image_to_video"
        )
    return possible


def draw_task(weights: Mapping[str, float], seed: int) -> str:
    # A stream of its own, so that the mix does not move the sample's noise.
    point = np.random.default_rng([seed, 1]).random()
    bounds = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(bounds, point * bounds[-1])]


def _text(source: str, published: Published | None) -> ByteTokenizer | PretrainedTokenizer:
    if published.own.bytes_tokenizer if published else source == "bytes":
        return ByteTokenizer()
    if not published:
        return PretrainedTokenizer(source)
    pipeline = published.pipeline
    with_system_prompt = bool(pipeline.index.get("default_use_system_prompt", True))
    return PretrainedTokenizer(str(pipeline.fetch("text_tokenizer")), KEY, with_system_prompt)


def _sound(source: str | None, published: Published | None, device: torch.device) -> SoundTokenizer:
    if published and not source and "sound_tokenizer" in published.pipeline.components:
        source = str(published.pipeline.fetch("sound_tokenizer"))
    sound = LogMel(device) if source is None else CosmosAudio(source, device)
    if published is None or "sound" not in published.heads:
        return sound
    given, wanted = (sound.features, sound.fps), (published.heads["sound"], published.options.sound_latent_fps)
    if given != wanted or (source is None) != published.own.log_mel:
        theirs = "the log-mel" if published.own.log_mel else "an audio tokenizer"
        raise HalationError(
            f"{source or 'the log-mel'} gives {given[0]} sound features at {given[1]:g} Hz, but {KEY} "
            f"{published.pipeline.source} takes {wanted[0]} at {wanted[1]:g} Hz from {theirs}; set "
            "model.sound.tokenizer to match, or train without sound"
        )
    return sound


def _check_data(config: MoTConfig, facts: DataFacts) -> None:
    for task in (task for task, weight in (config.tasks or {}).items() if weight):
        if facts.frames == 1 and TASKS[task].has_video:
            raise HalationError(f"model.tasks has {task}, but the data has no clips; remove it, or raise data.frames")
        if TASKS[task].actions != "none" and not facts.action_mean:
            raise HalationError(f"model.tasks has {task}, but the data has no actions; remove it")
    if config.sound.enabled and not facts.has_sound:
        raise HalationError("model.sound.enabled is true, but no clip in the data has sound; turn it off")
