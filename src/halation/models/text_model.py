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
    wide_weights: tuple[str, ...] = ()  # endings of the blocks' matrices that are used in float32 at any precision

    @property
    @abstractmethod
    def vocabulary(self) -> dict[str, int] | None:
        """That of its text tokenizer, if one was read from files."""

    def narrow_blocks(self) -> None:
        """For a model that will not be trained: hold the blocks' matrices as autocast would round them anyway."""
        for name, value in self.network.get_submodule("blocks").named_parameters():
            if value.ndim > 1 and value.dtype != self.precision and not name.endswith(self.wide_weights):
                value.requires_grad_(False)  # FSDP2 wants one dtype among those that take gradients.
                value.data = value.data.to(self.precision)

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
