"""Clips from a few prompts during training."""

from functools import partial
from typing import cast

import numpy as np
from torch import Tensor

from halation.callbacks.sampling import SamplingCallback
from halation.data.dataset import Dataset
from halation.data.pixels import to_frames
from halation.errors import HalationError
from halation.models.base import DiffusionModel
from halation.models.text_model import TextModel
from halation.training.trainer import Trainer

_DEFAULT_PROMPTS = 4
_STRIP_FRAMES = 5


class VideoPreviewCallback(SamplingCallback):
    """Without `prompts`, the dataset's first few captions. A run on pictures gets pictures."""

    _key = "video_preview"

    def __init__(
        self,
        every_n: int = 1000,
        prompts: list[str] | None = None,
        cfg_scale: float = 1.5,
        num_steps: int = 35,
        seed: int = 0,
        is_ema: bool = True,
        run_at_start: bool = False,
    ) -> None:
        super().__init__(every_n, [cfg_scale], num_steps, seed, is_ema, run_at_start)
        if prompts == []:
            raise HalationError("prompts cannot be empty; leave it out for the dataset's first captions")
        self.prompts, self.cfg_scale = prompts, cfg_scale

    def check(self, model: DiffusionModel) -> None:
        if not isinstance(model, TextModel):
            raise HalationError(f"video_preview needs a model that takes text, which {type(model).__name__} is not")
        for number, prompt in enumerate(self.prompts or ()):
            model.expect_prompt(f"prompt {number} of video_preview", prompt)
        super().check(model)

    def _draw(self, trainer: Trainer, model: DiffusionModel, weights: str, iteration: int) -> tuple[np.ndarray, str]:
        sampler, prompts, strips = cast(TextModel, model), self.prompts or _first_captions(trainer.dataset), []
        task = "text_to_video" if sampler.facts.frames > 1 else "text_to_image"
        generate = partial(sampler.generate, task, num_steps=self.num_steps, cfg_scale=self.cfg_scale)
        for number, prompt in enumerate(prompts):
            clip = self._generated(partial(generate, prompt, seed=self.seed + number))
            clip = clip._replace(pixels=cast(Tensor, clip.pixels).cpu())  # The next one needs the device's memory.
            pixels = cast(Tensor, clip.pixels)
            shown = np.unique(np.linspace(0, pixels.shape[1] - 1, _STRIP_FRAMES).astype(int))
            strips.append(to_frames(pixels[:, shown.tolist()]))
            if pixels.shape[1] > 1 and trainer.rank == 0:
                clip.write_video(path := trainer.run.samples / f"{weights}_{iteration:09d}_{number}.mp4")
                trainer.log_video(f"{self._key}/{weights}_{number}", path, prompt)
            trainer.world.barrier()  # so that no rank waits for a file inside a collective
        return np.stack(strips), f"rows: {prompts}; scale {self.cfg_scale}"


def _first_captions(dataset: Dataset) -> list[str]:
    captions: dict[str, None] = {}
    for sample in dataset.samples:
        captions |= dict.fromkeys(sample.record.captions[:1])
        if len(captions) == _DEFAULT_PROMPTS:
            break
    return list(captions) or [""]
