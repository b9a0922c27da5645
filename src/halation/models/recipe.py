"""How a published model's makers sample from it."""

from typing import Literal, NamedTuple


class Recipe(NamedTuple):
    num_steps: int
    cfg_scale: float
    negative_prompt: str
    low_noise_cfg_scale: float | None = None  # It takes the place of `cfg_scale` below the experts' boundary.
    solver: Literal["euler", "unipc", "renoise"] = "unipc"  # The last is for a model that was distilled with it.
