"""Check what a robot reports, and bring it into the form that a run was trained on."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from halation.data.robot import RobotFacts
from halation.errors import HalationError, first_few
from halation.geometry import Size
from halation.media import resize_and_crop

Observation = Mapping[str, Any]

TASK = "task"

_ASPECT_SLACK = 0.02
_KEYS_SHOWN, _KEY_CHARS = 12, 80


def flattened(observation: Observation, renames: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    """Name the items of nested maps with dots, as LeRobot does. A name with slashes also gets one with dots."""
    found: dict[str, Any] = {}
    for key, value in observation.items():
        if isinstance(value, Mapping):
            found |= flattened(value, renames, f"{prefix}{key}.")
        else:
            names = [f"{prefix}{key}", f"{prefix}{key}".replace("/", ".")]
            found |= dict.fromkeys([renames[name] for name in names if name in renames] or names, value)
    return found


def instruction_in(observation: Observation, default: str | None) -> str:
    text = observation.get(TASK, default)
    if text is None:
        raise HalationError(
            f"the policy was trained on several instructions; give one as {TASK}, or to a server as prompt"
        )
    if not isinstance(text, str):
        raise HalationError(f"the instruction must be text, not {type(text).__name__}")
    return text


def pictures_in(observation: Observation, robot: RobotFacts, count: int = 1) -> np.ndarray:
    """Return the cameras side by side, as uint8 [count,H,W,3]."""
    clips = []
    for name, recorded in robot.cameras:
        name = name or _only_picture(observation)
        clip = _array(observation, name, "camera")
        if clip.dtype != np.uint8:
            raise HalationError(f"the camera {name} must give uint8 from 0 to 255, not {clip.dtype}")
        if clip.shape[-1:] != (3,) or clip.ndim < 3 or clip.shape[:-3] not in _leading(count):
            wanted = f"[{count}, H, W, 3], oldest first" if count > 1 else "[H, W, 3]"
            raise HalationError(f"the camera {name} must have the shape {wanted}, not {list(clip.shape)}")
        _check_size(name, Size(clip.shape[-2], clip.shape[-3]), recorded, robot.size)
        clips.append([resize_and_crop(frame, robot.size) for frame in clip.reshape(count, *clip.shape[-3:])])
    return np.concatenate(clips, axis=2)


def state_in(observation: Observation, robot: RobotFacts, count: int = 1) -> np.ndarray:
    """Return the columns side by side, as float32 [count, S]."""
    parts = [np.empty((count, 0), np.float32)]
    for name, width in robot.state_columns:
        values = _array(observation, name, "state")
        if values.dtype.kind not in "fiub":
            raise HalationError(f"the state {name} must hold numbers, not {values.dtype}")
        shapes = [(*leading, width) for leading in _leading(count)] + _leading(count) * (width == 1)
        if values.shape not in shapes:
            wanted = f"[{count}, {width}], oldest first" if count > 1 else f"[{width}]"
            raise HalationError(f"the state {name} must have the shape {wanted}, not {list(values.shape)}")
        with np.errstate(over="ignore"):
            parts.append(values.astype(np.float32).reshape(count, width))
        if len(faults := np.argwhere(~np.isfinite(parts[-1]))):
            row, place = faults[0]
            raise HalationError(f"value {place} of the state {name} is {parts[-1][row, place]}; give finite numbers")
    return np.hstack(parts)


def _leading(count: int) -> list[tuple[int, ...]]:
    return [(count,)] + [()] * (count == 1)


def _array(observation: Observation, name: str, kind: str) -> np.ndarray:
    if name not in observation:
        raise HalationError(f"the observation has no {kind} {name}; it has {_keys(observation)}")
    try:
        return np.asarray(observation[name])
    except (ValueError, TypeError, RuntimeError) as error:
        raise HalationError(f"the {kind} {name} is not an array: {error}") from error


def _keys(observation: Observation) -> str:
    return first_few([repr(key)[:_KEY_CHARS] for key in observation], _KEYS_SHOWN) or "nothing"


def _only_picture(observation: Observation) -> str:
    names = {id(value): name for name, value in observation.items() if getattr(value, "ndim", 0) >= 3}
    if len(names) != 1:
        raise HalationError(
            "the run did not name its camera, so an observation must hold exactly one picture, as uint8 [H, W, 3]; "
            f"it has {_keys(observation)}"
        )
    return names.popitem()[1]


def _check_size(name: str, given: Size, recorded: Size | None, seen: Size) -> None:
    """A picture of another shape would be cropped to another view than those of training."""

    def is_like(size: Size) -> bool:
        return abs(math.log(given.width * size.height / (given.height * size.width))) <= _ASPECT_SLACK

    is_large = given.width >= seen.width and given.height >= seen.height
    if given != recorded and not (is_large and (recorded is None or is_like(recorded) or is_like(seen))):
        sizes = " or ".join(map(str, dict.fromkeys(filter(None, (recorded, seen)))))
        raise HalationError(
            f"the camera {name} has the shape [{given.height}, {given.width}, 3]; give a picture of {sizes} (width by "
            "height), or a larger one of the same proportions"
        )
