"""What sampling, previews and export need of a model that takes text."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from halation.data.batch import DataFacts
from halation.data.pixels import to_frames
from halation.geometry import Size
from halation.media import write_mp4
from halation.models.base import DiffusionModel
from halation.models.flow import check_sampler
from halation.models.pipeline import Pipeline
from halation.models.tasks import TASKS, check_inputs, resolve_clip
from halation.parallel.world import World

# Frees the network's memory for as long as a text encoder needs it.
MakeRoom = Callable[[], AbstractContextManager[None]]


class Generated(NamedTuple):
    """What the task does not generate is None."""

    pixels: Tensor | None  # [3,T,H,W] in [-1, 1]
    actions: Tensor | None  # [steps, D] in the data's units
    sound: Tensor | None  # [channels, samples]
    fps: float  # 0 for a picture
    sound_rate: int = 0  # Hz

    def write_video(self, path: Path) -> None:
        assert self.pixels is not None
        sound = None if self.sound is None else self.sound.cpu().numpy()
        write_mp4(path, to_frames(self.pixels), self.fps, sound, self.sound_rate)


class Generation(NamedTuple):
    """A call of `generate`, checked and with nothing left open."""

    task: str
    prompt: str
    size: Size
    frames: int
    fps: float
    pixels: Tensor | None  # the frames that the task is given
    actions: Tensor | None
    num_steps: int
    cfg_scale: float
    seed: int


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
        for name, value in (pair for block in self.blocks for pair in block.named_parameters()):
            if value.ndim > 1 and value.dtype != self.precision and not name.endswith(self.wide_weights):
                value.requires_grad_(False)  # FSDP2 wants one dtype among those that take gradients.
                value.data = value.data.to(self.precision)

    @abstractmethod
    def expect_prompt(self, name: str, prompt: str) -> None:
        """Before training, for a prompt that will be sampled during it. Raises `HalationError` if it is unfit."""

    def prepare_text(self, captions: Iterable[str], folder: Path, world: World, make_room: MakeRoom) -> None:
        """Once on every rank, before the first step. What is worth keeping for a restart goes in `folder`."""

    def embed_expected(self) -> None:
        """Run any text encoder on the expected prompts now, as is best before the network is allocated."""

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
        """One sample. Every rank of a sharded model must make the same call.

        Of `pixels`, [3,T,H,W], only inverse dynamics reads past the first frame.
        """
        check_sampler(num_steps, cfg_scale, seed)
        self.check_task(task)
        check_inputs(task, pixels, actions)
        if pixels is not None and TASKS[task].given_frames == "first":
            pixels = pixels[:, :1]
        clip = resolve_clip(task, size, frames, fps, pixels, self.facts)
        with self.evaluating():
            return self._generate(Generation(task, prompt, *clip, pixels, actions, num_steps, cfg_scale, seed))

    @abstractmethod
    def check_task(self, task: str) -> None:
        """Raises `HalationError` for one that this model cannot do."""

    @abstractmethod
    def _generate(self, asked: Generation) -> Generated: ...
