"""Checking what Wan is asked to generate."""

import math

from torch import Tensor

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.geometry import Size, check_frames

TASKS = ("text_to_image", "text_to_video", "image_to_video")


def check_settings(num_steps: int, cfg_scale: float, seed: int) -> None:
    if num_steps < 1 or seed < 0:
        raise HalationError(f"sampling needs a step or more and a seed of 0 or more; got {num_steps} and {seed}")
    if not math.isfinite(cfg_scale):
        raise HalationError(f"the scale of guidance must be finite, not {cfg_scale}")


def check_inputs(task: str, pixels: Tensor | None, actions: Tensor | None) -> None:
    if task not in TASKS:
        raise HalationError(f"{task} is not a task of Wan's; use one of {', '.join(TASKS)}")
    if actions is not None:
        raise HalationError("Wan takes no actions; leave them out")
    if (pixels is None) == (task == "image_to_video"):
        remedy = "starts from a first frame; give pixels" if pixels is None else "takes no pixels; use image_to_video"
        raise HalationError(f"{task} {remedy}")
    if pixels is None:
        return
    if pixels.ndim != 4 or len(pixels) != 3 or 0 in pixels.shape:
        raise HalationError(f"the first frame must come as [3, frames, height, width], not {[*pixels.shape]}")
    if not (pixels.is_floating_point() and pixels[:, 0].isfinite().all()):
        raise HalationError("the first frame must be finite floats; scale 8-bit pixels with x / 127.5 - 1")


def resolve_clip(
    task: str, size: Size | None, frames: int | None, fps: float | None, pixels: Tensor | None, facts: DataFacts
) -> tuple[Size, int, float]:
    """Size, frames and frame rate. What is not asked for is the first frame's, or else the data's."""
    given = None if pixels is None else Size(pixels.shape[3], pixels.shape[2])
    size = Size(*(size or given or facts.size))
    if given not in (None, size):
        raise HalationError(f"the first frame is {given}, but the size asked for is {size}; resize it")
    if task == "text_to_image":
        if frames not in (None, 1):
            raise HalationError(f"a picture has one frame, not {frames}; use text_to_video")
        return size, 1, 0.0
    if (frames := check_frames(facts.frames if frames is None else frames)) == 1:
        raise HalationError(f"{task} makes 5 frames or more; ask for them, or use text_to_image")
    if not 0 < (fps := facts.fps if fps is None else fps) < math.inf:
        raise HalationError(f"{task} needs a frame rate above 0, not {fps}; ask for one")
    return size, frames, fps
