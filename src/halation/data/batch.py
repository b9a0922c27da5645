"""What a model is given of the data: a micro-batch, and before that each sample's shape and facts about them all."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from pydantic import TypeAdapter
from torch import Tensor

from halation.data.rng import SampleRNG
from halation.data.robot import RobotFacts
from halation.geometry import Size

# A [C,T,H,W] clip for each sample. Clips of one shape come stacked, as [B,C,T,H,W].
Clips = Tensor | list[Tensor]

# These are the keys of `Batch.extras` for a model that is given the first frame of a clip, or its first and last.
CONDITION_LATENTS = "condition_latents"  # [C,T,h,w]
IMAGE_FEATURES = "image_features"  # [1 or 2, tokens, width]
LOSS_MASKS = "loss_masks"  # With `data.masks`, for any model: uint8 [H,W], which is 255 where the loss counts in full.
ROBOT_STATE = "robot_state"  # With `data.robot.state`: float32 [history, S] on the host, as stored and oldest first.


class Batch(TypedDict):
    pixels: Clips  # float32 in [-1, 1], of the samples that this rank has to encode: none when all are cached
    labels: Tensor  # [B]; -1 for no class
    seeds: list[int]  # the only source of each sample's random numbers
    names: list[str]
    captions: list[str]  # empty for a sample with none
    fps: list[float]  # 0 for a picture
    # The next two stay on the host, where their values can be checked without waiting for the device.
    # Actions run from the present frame to the last, or to the end of the episode if that comes first.
    actions: list[Tensor | None]  # float32 [steps, D] as stored, at `DataFacts.action_fps`
    sounds: list[Tensor | None]  # float32 [channels, samples] in the model's `SoundFormat`, as long as frames / fps
    sources: NotRequired[list[str]]  # with `data.sources`, the name of each sample's own
    starts: NotRequired[list[float]]  # the seconds of each sample that lie before its window
    draws: NotRequired[SampleRNG]  # what the seeds give, if the loader has drawn it ahead
    tasks: NotRequired[list[str]]  # what each sample is asked for in sampling; in training its seed decides
    negated: NotRequired[list[bool]]  # in sampling, whether each caption is a negative prompt
    end_frames: NotRequired[
        list[Tensor]
    ]  # in sampling: [3, 1 or 2, H, W] in [-1, 1], the first frame and then the last
    extras: NotRequired[dict[str, list[Tensor]]]  # what else the model asks of the data, with a tensor for each sample


def stand_in_batch(seeds: Sequence[int], device: torch.device, fps: float) -> Batch:
    """Return a batch for samples that come from no file. Each has class 0 and an empty caption."""
    count = len(seeds)
    return Batch(
        pixels=[],
        labels=torch.zeros(count, dtype=torch.long, device=device),
        seeds=list(seeds),
        names=["a sample"] * count,
        captions=[""] * count,
        fps=[fps] * count,
        actions=[None] * count,
        sounds=[None] * count,
    )


class SampleShape(NamedTuple):
    """All that fixes a sample's cost, and is known before it is read."""

    name: str
    size: Size
    frames: int
    fps: float
    caption: str
    action_steps: int
    has_sound: bool


class Cost(NamedTuple):
    tokens: int
    flops: int
    noise: int = 0  # the values of it that a step may need


class SoundFormat(NamedTuple):
    rate: int  # Hz
    channels: int


@dataclass(frozen=True)
class DataFacts:
    """Kept in each checkpoint, so that sampling needs no dataset."""

    size: Size  # the commonest, as are `frames` and `fps` among the videos if there are any
    frames: int = 1
    fps: float = 0.0
    class_names: list[str] = field(default_factory=list)
    has_sound: bool = False
    action_fps: float = 0.0
    action_names: list[str] = field(default_factory=list)
    action_mean: list[float] = field(default_factory=list)  # over the training samples
    action_std: list[float] = field(default_factory=list)  # never 0
    robot: RobotFacts | None = None  # if its episodes are framed for a policy

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataFacts":
        robot = stored.get("robot") and TypeAdapter(RobotFacts).validate_python(stored["robot"])
        return replace(cls(**stored), size=Size(*stored["size"]), robot=robot)

    def to_json(self) -> dict[str, Any]:
        """Without a robot, the key is left out, so that earlier releases can read the rest."""
        return {key: value for key, value in asdict(self).items() if value is not None}
