"""Clips from a few prompts during training."""

import logging
from contextlib import nullcontext
from itertools import islice
from typing import cast

import numpy as np
from torch import Tensor

from halation.data.batch import Batch
from halation.data.pixels import to_frames
from halation.errors import HalationError
from halation.media import image_grid, write_mp4, write_png
from halation.models.base import DiffusionModel, StepOutput
from halation.models.text_model import TextModel
from halation.training.hooks import EveryN
from halation.training.trainer import Trainer

_DEFAULT_PROMPTS = 4
_STRIP_FRAMES = 5

log = logging.getLogger(__name__)


class VideoPreviewCallback(EveryN):
    """Without `prompts`, the dataset's first few captions. A run on pictures gets pictures."""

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
        super().__init__(every_n, run_at_start=run_at_start)
        if num_steps < 1 or seed < 0:
            raise HalationError(f"num_steps must be at least 1 and seed at least 0, not {num_steps} and {seed}")
        if prompts == []:
            raise HalationError("prompts cannot be empty; leave it out for the dataset's first captions")
        self.prompts, self.cfg_scale, self.num_steps = prompts, cfg_scale, num_steps
        self.seed, self.is_ema = seed, is_ema

    def check(self, model: DiffusionModel) -> None:
        if not isinstance(model, TextModel):
            raise HalationError(f"video_preview needs a model that takes text, which {type(model).__name__} is not")
        for number, prompt in enumerate(self.prompts or ()):
            model.expect_prompt(f"prompt {number} of video_preview", prompt)
        if self.is_ema and not model.ema:
            log.warning("EMA is off, so the previews show the live weights.")

    def every_n_impl(
        self,
        trainer: Trainer,
        model: DiffusionModel,
        data_batch: Batch,
        output_batch: StepOutput,
        loss: Tensor,
        iteration: int,
    ) -> None:
        sampler, weights = cast(TextModel, model), "ema" if self.is_ema and model.ema else "reg"
        captions = dict.fromkeys(caption for each in trainer.dataset.samples for caption in each.record.captions[:1])
        prompts = self.prompts or list(islice(captions, _DEFAULT_PROMPTS)) or [""]
        task = "text_to_video" if sampler.facts.frames > 1 else "text_to_image"
        with model.ema_scope() if weights == "ema" else nullcontext():
            clips = [
                sampler.generate(
                    task, prompt, num_steps=self.num_steps, cfg_scale=self.cfg_scale, seed=self.seed + number
                )
                for number, prompt in enumerate(prompts)
            ]
        if trainer.rank:
            return
        strips, stem = [], f"{weights}_{iteration:09d}"
        for number, (prompt, clip) in enumerate(zip(prompts, clips, strict=True)):
            frames = to_frames(cast(Tensor, clip.pixels))
            strips.append(frames[np.unique(np.linspace(0, len(frames) - 1, _STRIP_FRAMES).astype(int))])
            if len(frames) > 1:
                path = trainer.run.samples / f"{stem}_{number}.mp4"
                rate = model.sound_format.rate if model.sound_format else 0
                write_mp4(path, frames, clip.fps, None if clip.sound is None else clip.sound.cpu().numpy(), rate)
                trainer.log_video(f"video_preview/{weights}_{number}", path, prompt)
        grid = image_grid(np.stack(strips))
        write_png(trainer.run.samples / f"{stem}.png", grid)
        trainer.log_image(f"video_preview/{weights}", grid, f"rows: {prompts}; scale {self.cfg_scale}")
