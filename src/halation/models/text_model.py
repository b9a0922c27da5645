"""What sampling, previews and export need of a model that takes text."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from halation.data.batch import DataFacts
from halation.geometry import Size
from halation.models.base import DiffusionModel
from halation.models.pipeline import Pipeline
from halation.parallel.world import World


class Generated(NamedTuple):
    """What the task does not generate is None."""

    pixels: Tensor | None  # [3,T,H,W] in [-1, 1]
    actions: Tensor | None  # [steps, D] in the data's units
    sound: Tensor | None  # [channels, samples] in the model's `sound_format`
    fps: float  # 0 for a picture


class TextModel(DiffusionModel):
    facts: DataFacts
    pipeline: Pipeline | None = None  # the published model that it starts from

    @abstractmethod
    def expect_prompt(self, name: str, prompt: str) -> None:
        """Before training, for a prompt that will be sampled during it. Raises `HalationError` if it is unfit."""

    def prepare_text(self, captions: Iterable[str], folder: Path, world: World) -> None:
        """Once on every rank, before the first step. What is worth keeping for a restart goes in `folder`."""

    @abstractmethod
    def generate(
        self,
        task: str,
        prompt: str = "",
        *,
        size: Size | None = None,
        frames: int | None = None,
        fps: float | None = None,
        pixels: Tensor | None = None,
        actions: Tensor | None = None,
        num_steps: int = 35,
        cfg_scale: float = 1.5,
        seed: int = 0,
    ) -> Generated:
        """One sample. Every rank of a sharded model must make the same call."""
