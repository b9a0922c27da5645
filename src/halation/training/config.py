"""The `trainer` section."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from halation.limits import MAX_BATCH, MAX_STEPS
from halation.sections import Section


class TrainerConfig(Section):
    max_iter: NonNegativeInt = Field(le=MAX_STEPS)
    grad_accum_iter: PositiveInt = Field(default=1, le=MAX_BATCH)
    logging_iter: PositiveInt = Field(default=10, le=MAX_STEPS)
    validation_iter: NonNegativeInt = Field(default=1000, le=MAX_STEPS)  # 0 for never
    save_iter: PositiveInt = Field(default=1000, le=MAX_STEPS)
    save_in_background: bool | None = None
    keep_last: PositiveInt | None = Field(default=3, le=MAX_STEPS)
    max_skipped_steps: NonNegativeInt = Field(default=5, le=MAX_STEPS)  # in a row, for a non-finite loss or gradient
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool = False

    def is_due(self, interval: int, step: int) -> bool:
        """An interval of 0 is never."""
        return interval > 0 and (step % interval == 0 or step == self.max_iter)

    def saves_in_background(self, ranks: int) -> bool:
        return ranks > 1 if self.save_in_background is None else self.save_in_background
