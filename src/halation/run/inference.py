"""A trained model for a user's program, with the options of `halation sample`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from halation.data.pixels import to_frames
from halation.device_memory import release_cached
from halation.errors import HalationError
from halation.models import Denoiser
from halation.models.causal.stream import BlockStream, Prompts
from halation.run.policy import NUM_STEPS, Policy
from halation.run.sample_options import PathLike, SampleOptions, Samples
from halation.run.saved import Saved, open_saved
from halation.sections import suggest

Answer = TypeVar("Answer")


class FrameStream(Iterator[np.ndarray]):
    """It yields each block as uint8 [T,H,W,3]."""

    def __init__(self, blocks: BlockStream) -> None:
        self._blocks, self.switch = blocks, blocks.switch

    def __next__(self) -> np.ndarray:
        return to_frames(next(self._blocks))


class TrainedModel:
    """It holds one set of weights, and loads another when a call names another step or strength."""

    def __init__(
        self, open_step: Callable[[int | None], Saved], step: int | None, lora_strength: float | None, **loading: Any
    ) -> None:
        self._open_step, self._loading = open_step, loading
        self._saved, self._strength = open_step(step), lora_strength
        self.step = self._saved.step
        self.denoiser = self._saved.load(lora_strength=lora_strength, **loading)
        self._held: tuple[int, float | None] | None = self.step, lora_strength

    def generate(self, prompt: str | Sequence[str] | None = None, **options: Any) -> np.ndarray:
        """Return uint8 [N,T,H,W,3]. The keywords are the options of `halation sample`, with underscores."""
        clips = []
        for _, made in self.samples(prompt, **options):
            if made.pixels is None:
                raise HalationError(
                    f"{options.get('task', 'this run')} makes actions alone; get them from samples(), not generate()"
                )
            clips.append(to_frames(made.pixels))
            del made  # The next one needs the device's memory.
        return np.stack(clips)

    def samples(self, prompt: str | Sequence[str] | None = None, **options: Any) -> Samples:
        """Yield each sample's name, and its pixels, sound and actions. Its noise depends on the seed and its number."""
        asked = _options(prompt, options)
        return self._answer(asked, asked.samples_of)

    def stream(self, prompt: Prompts, **options: Any) -> FrameStream:
        """Yield one clip of a causal model a block at a time. `prompt` may be `{first frame: prompt}`."""
        if (asked := _options(None, options)).num not in (None, 1):
            raise HalationError("a stream is one clip; leave out num, and give each stream a seed of its own")
        return FrameStream(next(self._answer(asked, partial(asked.streams_of, prompts=[prompt])))[1])

    def policy(self, num_steps: int = NUM_STEPS, actions_per_chunk: int | None = None, seed: int = 0) -> Policy:
        """The robot runs `actions_per_chunk` actions before the policy looks again, or by default a whole chunk."""
        options: dict[str, Any] = {"num_steps": num_steps, "actions_per_chunk": actions_per_chunk, "seed": seed}
        return self._answer(SampleOptions(), partial(Policy, **options))

    def _answer(self, asked: SampleOptions, begin: Callable[[Denoiser, Saved], Answer]) -> Answer:
        saved = self._saved if asked.step in (None, self.step) else self._open_step(asked.step)
        asked.check(saved)
        strength = self._strength if asked.lora_strength is None else asked.lora_strength
        if self._held == (saved.step, strength):
            return begin(self.denoiser, saved)
        if self._held:
            device, self._held = self.denoiser.device, None
            del self.denoiser
            release_cached(device)
        self.denoiser, answer = load_for(begin, saved, lora_strength=strength, **self._loading)
        self._held = saved.step, strength
        return answer


def _options(prompt: str | Sequence[str] | None, options: dict[str, Any]) -> SampleOptions:
    known = [field.name for field in fields(SampleOptions)]
    if unknown := [name for name in options if name not in known]:
        meant = suggest(unknown[0], ["num_steps"] if unknown[0] == "steps" else known)  # `step` is spelt closer.
        raise HalationError(f"{unknown[0]} is not an option of sampling; {meant}")
    return SampleOptions(prompt=prompt, **options)


def load_for(begin: Callable[[Denoiser, Saved], Answer], saved: Saved, **loading: Any) -> tuple[Denoiser, Answer]:
    """Load the weights only once `begin` has found the request sound and has embedded its prompts."""
    answers: list[Answer] = []
    model = saved.load(before_weights=lambda model: answers.append(begin(model, saved)), **loading)
    return model, answers.pop()


def load(
    path: PathLike,
    device: str | torch.device | None = None,
    ema: bool = True,
    step: int | None = None,
    *,
    tokenizer: PathLike | None = None,
    base: PathLike | None = None,
    lora_strength: float | None = None,
) -> TrainedModel:
    """Open a run, at its newest checkpoint or at `step`, or an export. `tokenizer` and `base` name what has moved."""
    open_step = partial(open_saved, Path(path), os.fspath(tokenizer or ""), os.fspath(base or ""))
    return TrainedModel(
        open_step, step, lora_strength, ema=ema, device=None if device is None else torch.device(device)
    )
