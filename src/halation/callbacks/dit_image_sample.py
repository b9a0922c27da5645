"""A grid of samples during training: a row for each guidance scale, a column for each class."""

from functools import partial
from typing import cast

import numpy as np

from halation.callbacks.sampling import SamplingCallback
from halation.data.pixels import to_pictures
from halation.errors import HalationError
from halation.models.base import DiffusionModel
from halation.models.dit import DiTModel
from halation.training.trainer import Trainer

_DEFAULT_CLASSES = 4


class DiTImageSampleCallback(SamplingCallback):
    _key = "dit_image_sample"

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
        if class_ids == [] or cfg_scales == []:
            raise HalationError("class_ids and cfg_scales cannot be empty; leave them out for the defaults")
        self.class_ids, self.cfg_scales = class_ids, cfg_scales or [1.0, 1.25, 1.5, 2.0]
        super().__init__(every_n, self.cfg_scales, num_steps, seed, is_ema, run_at_start)

    def check(self, model: DiffusionModel) -> None:
        if not hasattr(model, "generate_image"):
            raise HalationError(
                f"dit_image_sample needs a model with generate_image, which {type(model).__name__} lacks"
            )
        cast(DiTModel, model).check_class_ids(self.class_ids or ())
        super().check(model)

    def _draw(self, trainer: Trainer, model: DiffusionModel, weights: str, iteration: int) -> tuple[np.ndarray, str]:
        dit = cast(DiTModel, model)
        class_ids = self.class_ids or list(range(min(_DEFAULT_CLASSES, dit.num_classes)))
        seeds = [self.seed + column for column in range(len(class_ids))]

        def row(scale: float) -> np.ndarray:
            return to_pictures(
                dit.generate_image(class_ids=class_ids, num_steps=self.num_steps, cfg_scale=scale, seed=seeds)
            )

        rows = [self._generated(partial(row, scale)) for scale in self.cfg_scales]
        caption = (
            f"columns: classes {class_ids}; rows: scales {self.cfg_scales}; {self.num_steps} steps; seed {self.seed}"
        )
        return np.stack(rows), caption
