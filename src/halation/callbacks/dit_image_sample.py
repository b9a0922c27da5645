"""A grid of samples during training: a row for each guidance scale, a column for each class."""

import logging
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor

from halation.data.batch import Batch
from halation.data.pixels import to_pictures
from halation.errors import HalationError
from halation.media import image_grid, write_png
from halation.models.base import DiffusionModel, StepOutput
from halation.models.dit import DiTModel
from halation.training.hooks import EveryN
from halation.training.trainer import Trainer

_DEFAULT_CLASSES = 4

log = logging.getLogger(__name__)


class DiTImageSampleCallback(EveryN):
    def __init__(
        self,
        every_n: int = 5000,
        class_ids: list[int] | None = None,
        cfg_scales: list[float] | None = None,
        num_steps: int = 50,
        seed: int = 0,
        is_ema: bool = True,
        run_at_start: bool = False,
    ) -> None:
        super().__init__(every_n, run_at_start=run_at_start)
        if num_steps < 1 or seed < 0:
            raise HalationError(f"num_steps must be at least 1 and seed at least 0, not {num_steps} and {seed}")
        if class_ids == [] or cfg_scales == []:
            raise HalationError("class_ids and cfg_scales cannot be empty; leave them out for the defaults")
        self.class_ids, self.cfg_scales = class_ids, cfg_scales or [1.0, 1.25, 1.5, 2.0]
        self.num_steps, self.seed, self.is_ema = num_steps, seed, is_ema

    def check(self, model: DiffusionModel) -> None:
        if not hasattr(model, "generate_image"):
            raise HalationError(
                f"dit_image_sample needs a model with generate_image, which {type(model).__name__} lacks"
            )
        cast(DiTModel, model).check_class_ids(self.class_ids or ())
        if self.is_ema and not model.ema:
            log.warning("EMA is off, so the sample grids show the live weights.")

    def every_n_impl(
        self,
        trainer: Trainer,
        model: DiffusionModel,
        data_batch: Batch,
        output_batch: StepOutput,
        loss: Tensor,
        iteration: int,
    ) -> None:
        dit = cast(DiTModel, model)
        class_ids = self.class_ids or list(range(min(_DEFAULT_CLASSES, dit.num_classes)))
        seeds = [self.seed + column for column in range(len(class_ids))]
        weights = "ema" if self.is_ema and model.ema else "reg"
        with model.evaluating(), model.ema_scope() if weights == "ema" else nullcontext():
            rows = [
                dit.generate_image(class_ids=class_ids, num_steps=self.num_steps, cfg_scale=scale, seed=seeds)
                for scale in self.cfg_scales
            ]
        if trainer.rank:
            return
        grid = image_grid(to_pictures(torch.stack(rows)))
        write_png(trainer.run.samples / f"{weights}_{iteration:09d}.png", grid)
        caption = (
            f"columns: classes {class_ids}; rows: scales {self.cfg_scales}; {self.num_steps} steps; seed {self.seed}"
        )
        trainer.log_image(f"dit_image_sample/{weights}", grid, caption)
