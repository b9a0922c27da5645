"""From a clip with its caption, actions and sound to the tokens of one task, with the checks on the way."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.models.mot.config import MoTConfig
from halation.models.mot.sound import load_sound_tokenizer
from halation.models.mot.tasks import TASKS, Task
from halation.models.mot.text import Prompt, load_text_tokenizer
from halation.models.mot.tokens import Tokens, action_tokens, sound_tokens, vision_tokens


class SampleEncoder:
    """`name` is what an error calls the sample."""

    def __init__(self, config: MoTConfig, facts: DataFacts, device: torch.device) -> None:
        _check_data(config, facts)
        self._config, self._facts, self._device = config, facts, device
        self.text = load_text_tokenizer(config.text_source)
        self.sound = load_sound_tokenizer(config.sound.tokenizer, device) if config.sound.enabled else None
        self._mean, self._std = (torch.tensor(x, device=device) for x in (facts.action_mean, facts.action_std))

    def text_ids(self, name: str, prompt: Prompt) -> tuple[int, ...]:
        ids = self.text.encode(prompt)
        if len(ids) > self._config.max_text_tokens:
            raise HalationError(
                f"{name}: the caption makes a prompt of {len(ids)} tokens, and model.max_text_tokens is "
                f"{self._config.max_text_tokens}; shorten the caption or raise the limit"
            )
        return ids

    def check_action_dim(self, name: str) -> None:
        if (columns := len(self._mean)) > self._config.action_dim:
            raise HalationError(
                f"{name}: the actions have {columns} columns, and model.action_dim is {self._config.action_dim}; "
                f"choose fewer columns, or raise it to {columns}"
            )

    def parts(
        self, name: str, task: Task, latents: Tensor, fps: float, actions: Tensor | None, sound: Tensor | None
    ) -> dict[str, Tokens]:
        """From latents [C,T,H,W], actions in the data's units, and what `encode_sound` gives."""
        given_frames = {"none": 0, "first": 1, "all": latents.shape[1]}[task.given_frames]
        parts = {"vision": vision_tokens(latents.to(self._device), fps, given_frames)}
        if self.sound and sound is not None:
            parts["sound"] = sound_tokens(sound, self.sound.format.rate / self.sound.hop)
        if actions is not None:
            self._check_actions(name, actions)  # whether or not this task reads them
        if actions is not None and task.actions != "none":
            scaled = (actions.to(self._device, torch.float32) - self._mean) / self._std
            given = task.actions == "given"
            parts["action"] = action_tokens(scaled, self._facts.action_fps, self._config.action_dim, given)
        return parts

    def encode_sound(self, name: str, wave: Tensor | None, frames: int, fps: float) -> Tensor | None:
        if self.sound is None or wave is None or frames == 1:
            return None
        if not wave.isfinite().all():
            raise HalationError(f"{name}: its sound is not finite; mend the file or leave it out")
        # The last token is filled with silence.
        padded = F.pad(wave, (0, self.sound.length(frames, fps) * self.sound.hop - wave.shape[1]))
        with torch.no_grad():
            return self.sound.encode(padded.to(self._device))

    def decode_actions(self, values: Tensor) -> Tensor:
        return values[:, : len(self._mean)] * self._std + self._mean

    def _check_actions(self, name: str, actions: Tensor) -> None:
        self.check_action_dim(name)
        names = self._facts.action_names
        if actions.ndim != 2 or actions.shape[1] != len(self._mean):
            raise HalationError(
                f"{name}: the actions have the shape {[*actions.shape]}; "
                f"give [steps, {len(self._mean)}], with the columns {', '.join(names)}"
            )
        if not actions.isfinite().all():
            step, column = (~actions.isfinite()).nonzero()[0].tolist()
            raise HalationError(
                f"{name}: step {step} of the action {names[column]} is {actions[step, column]}; give finite actions"
            )


def _check_data(config: MoTConfig, facts: DataFacts) -> None:
    for task in (task for task, weight in (config.tasks or {}).items() if weight):
        if facts.frames == 1:
            raise HalationError(f"model.tasks has {task}, but the data has no clips; remove it, or raise data.frames")
        if TASKS[task].actions != "none" and not facts.action_mean:
            raise HalationError(f"model.tasks has {task}, but the data has no actions; remove it")
    if config.sound.enabled and not facts.has_sound:
        raise HalationError("model.sound.enabled is true, but no clip in the data has sound; turn it off")
