"""What a model that takes text can be asked for: each task, what it is given, and the clip that it makes."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from halation.data.batch import DataFacts
from halation.data.robot import RobotFacts
from halation.errors import HalationError, check_range
from halation.geometry import Size, check_frames
from halation.limits import MAX_FPS, MAX_FRAMES, MAX_SIDE

_MIN_FPS = 0.001  # the lowest that an mp4 is written at


class Task(NamedTuple):
    given_frames: Literal["none", "first", "ends", "all", "alone"]  # "alone" is the first, with no video after it
    actions: Literal["none", "given", "generated"]

    @property
    def has_video(self) -> bool:
        return self.given_frames != "alone"


ACTIONS_ONLY = "actions_only"
TASKS = {
    "text_to_image": Task("none", "none"),
    "text_to_video": Task("none", "none"),
    "image_to_video": Task("first", "none"),
    "first_last_frame_to_video": Task("ends", "none"),
    "forward_dynamics": Task("first", "given"),
    "inverse_dynamics": Task("all", "generated"),
    "policy": Task("first", "generated"),
    ACTIONS_ONLY: Task("alone", "generated"),
}


def check_inputs(task: str, pixels: Tensor | None, last_frame: Tensor | None, actions: Tensor | None) -> None:
    kind = TASKS[task]
    for name, value, wanted in (
        ("pixels", pixels, {"none": None, "all": "a clip"}.get(kind.given_frames, "a first frame")),
        ("last_frame", last_frame, "a first and a last frame" if kind.given_frames == "ends" else None),
        ("actions", actions, "actions" if kind.actions == "given" else None),
    ):
        if wanted and value is None:
            raise HalationError(f"{task} starts from {wanted}; give {name}")
        if not wanted and value is not None:
            raise HalationError(f"{task} takes no {name}; leave that out, or choose another task")
    for name, value in (("pixels", pixels), ("last_frame", last_frame)):
        if value is None:
            continue
        if value.ndim != 4 or len(value) != 3 or not value.numel():
            raise HalationError(f"{name} must have the shape [3, frames, height, width], not {[*value.shape]}")
        if not value.is_floating_point() or not value.isfinite().all():
            raise HalationError(f"{name} must be finite floats; scale 8-bit pixels with x / 127.5 - 1")
    if pixels is not None and last_frame is not None and last_frame.shape != (shape := (3, 1, *pixels.shape[2:])):
        raise HalationError(f"last_frame must be one frame of the pixels' size, {[*shape]}, not {[*last_frame.shape]}")


def check_limits(size: Size | None, frames: int | None, fps: float | None, most_frames: int = MAX_FRAMES) -> None:
    """These need no model to be loaded."""
    for side in size or ():
        check_range("each side of the size (--size)", side, 1, MAX_SIDE)
    check_range("the number of frames (--frames)", frames, 1, most_frames)
    if fps is not None and not fps > 0:
        raise HalationError(f"a clip needs a frame rate above 0 (--fps), not {fps}")
    check_range("the frame rate (--fps)", fps, _MIN_FPS, MAX_FPS)


def robot_for(task: str, facts: DataFacts) -> RobotFacts | None:
    """Only a task with actions is given the robot's state and history."""
    return facts.robot if TASKS[task].actions != "none" else None


def facts_for(task: str, facts: DataFacts) -> DataFacts:
    """A task with actions has the robot's clip, even if other video is more common in the data."""
    robot = robot_for(task, facts)
    return replace(facts, size=robot.tiled_size, frames=robot.frames, fps=robot.fps) if robot else facts


def history_of(task: str, facts: DataFacts) -> int:
    """Return how many frames of the task's clip lie before its first action, or at it."""
    return robot.history if (robot := robot_for(task, facts)) else 1


def resolve_state(task: str, state: Tensor | None, facts: DataFacts) -> Tensor | None:
    columns = robot.state_columns if (robot := robot_for(task, facts)) else []
    if columns and state is None:
        raise HalationError(f"{task} starts from the robot's {', '.join(name for name, _ in columns)}; give state")
    if state is not None and not columns:
        raise HalationError(f"{task} of this model takes no state; leave that out")
    return state


def given_frames(task: str, pixels: Tensor, facts: DataFacts) -> Tensor:
    """A lone picture stands for the start of an episode, and fills the whole history."""
    history = history_of(task, facts)
    if 1 < pixels.shape[1] < history:
        raise HalationError(f"{task} starts from {history} frames, or from one picture, not from {pixels.shape[1]}")
    return pixels[:, :history].expand(-1, history, -1, -1)


def resolve_actions(task: str, actions: Tensor | None, frames: int, fps: float, facts: DataFacts) -> Tensor | None:
    """Return the given actions, or a stand-in of the right shape for those that are to be generated."""
    if TASKS[task].actions == "none":
        return None
    if facts.robot and not TASKS[task].has_video:
        return torch.zeros(facts.robot.chunk, len(facts.action_mean))
    steps = round((frames - history_of(task, facts)) / fps * facts.action_fps)
    window = f"{frames} frames at {fps:g} fps span {steps} actions at {facts.action_fps:g} Hz"
    if steps < 1:
        raise HalationError(f"{window}; ask for more frames")
    if actions is not None and actions.ndim == 2 and len(actions) != steps:
        raise HalationError(f"{window}, but {len(actions)} are given; change one or the other")
    return torch.zeros(steps, len(facts.action_mean)) if actions is None else actions


def resolve_clip(
    task: str, size: Size | None, frames: int | None, fps: float | None, pixels: Tensor | None, facts: DataFacts
) -> tuple[Size, int, float]:
    """Size, frames and frame rate: as asked, else those of `pixels`, else the data's."""
    facts = facts_for(task, facts)
    check_limits(size, frames, None if task == "text_to_image" else fps)
    given = None if pixels is None else Size(pixels.shape[3], pixels.shape[2])
    size = Size(*(size or given or facts.size))
    if given not in (None, size):
        raise HalationError(f"the pixels are {given}, but the size asked for is {size}; resize them")
    if facts.robot and not TASKS[task].has_video:
        if frames is not None or fps is not None:
            raise HalationError(f"{task} makes no video, and its chunk is that of training; leave out frames and fps")
        return size, facts.robot.history, facts.robot.fps
    if task == "text_to_image":
        if frames not in (None, 1):
            raise HalationError(f"text_to_image makes one frame, not {frames}; use text_to_video")
        return size, 1, 0.0
    if pixels is not None and TASKS[task].given_frames == "all":
        if frames not in (None, pixels.shape[1]):
            raise HalationError(f"the clip has {pixels.shape[1]} frames, but {frames} are asked for; trim it")
        frames = pixels.shape[1]
    if (frames := check_frames(facts.frames if frames is None else frames)) == 1:
        raise HalationError(f"{task} makes 5 frames or more; ask for them, or use text_to_image")
    if not 0 < (fps := facts.fps if fps is None else fps) < math.inf:
        raise HalationError(f"{task} needs a frame rate above 0, not {fps}; ask for one")
    return size, frames, fps
