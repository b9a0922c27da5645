"""Check what a robot reports, and bring it into the form that a run was trained on."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np

from halation.data.readers.captions import MAX_CAPTION_CHARS
from halation.data.records import LAST
from halation.data.robot import RobotFacts
from halation.errors import HalationError, first_few
from halation.geometry import Size
from halation.media import resize_and_crop

Observation = Mapping[str, Any]

TASK = "task"

_ASPECT_SLACK = 0.02
_KEYS_SHOWN, _LONGEST_KEY = 12, 256
# openpi's clients and LeRobot's environments use these names.
_USUAL_NAMES = {"prompt": TASK, "pixels": "observation.image", "agent_pos": "observation.state"}

log = logging.getLogger(__name__)


def check_renames(renames: Mapping[str, str], robot: RobotFacts) -> None:
    if unknown := [name for name in renames.values() if name not in _features(robot)]:
        raise HalationError(f"--rename names {unknown[0]}, but the policy reads {', '.join(_features(robot))}")


def by_feature(observation: Observation, robot: RobotFacts, renames: Mapping[str, str]) -> dict[str, Any]:
    """Give each item the name of the feature that it stands for. Of two for one feature, the closer name wins."""
    if not isinstance(observation, Mapping):
        raise HalationError(f"an observation maps feature names to arrays; it is no {type(observation).__name__}")
    features, found = _features(robot), []
    for key, value in _items(observation):
        dotted = key.replace("/", ".")
        usual = _USUAL_NAMES.get(dotted, dotted.replace("pixels.", "observation.images."))
        names = enumerate((renames.get(key), renames.get(dotted), key, dotted, usual))
        found.append((*next(((rank, name) for rank, name in names if name in features), (0, key)), value))
    return {name: value for _, name, value in sorted(found, key=itemgetter(0), reverse=True) if value is not None}


def instruction_in(observation: Observation, default: str | None, prefix: str) -> str:
    """`prefix` is what training put before each caption."""
    if (text := observation.get(TASK, default)) is None:
        raise HalationError(f"the policy was trained on several instructions; give one as {TASK} or as prompt")
    if not isinstance(text, str):
        raise HalationError(f"the instruction must be text, not {type(text).__name__}")
    if len(text) > MAX_CAPTION_CHARS:
        raise HalationError(f"the instruction has {len(text):,} characters, and the limit is {MAX_CAPTION_CHARS:,}")
    return prefix + text.removeprefix(prefix)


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


def _features(robot: RobotFacts) -> list[str]:
    return [name for name, _ in (*robot.cameras, *robot.state_columns) if name] + [TASK]


def _items(observation: Observation, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The items of nested maps are named with dots."""
    for key, value in observation.items():
        if len(name := f"{prefix}{key}") > _LONGEST_KEY:
            raise HalationError(f"the observation has a key of over {_LONGEST_KEY} characters")
        yield from _items(value, f"{name}.") if isinstance(value, Mapping) else [(name, value)]


def _leading(count: int) -> list[tuple[int, ...]]:
    return [(count,)] + [()] * (count == 1)


def _array(observation: Observation, name: str, kind: str) -> np.ndarray:
    if name not in observation:
        meaning = ", which is the action that was taken last" * name.startswith(LAST)
        raise HalationError(f"the observation has no {kind} {name}{meaning}; it has {_keys(observation)}")
    try:
        return np.asarray(observation[name])
    except (ValueError, TypeError, RuntimeError) as error:
        raise HalationError(f"the {kind} {name} is not an array: {error}") from error


def _keys(observation: Observation) -> str:
    return first_few(sorted(map(repr, observation)), _KEYS_SHOWN) or "nothing"


def _only_picture(observation: Observation) -> str:
    names = [name for name, value in observation.items() if getattr(value, "ndim", 0) >= 3]
    if len(names) != 1:
        raise HalationError(
            "the run did not name its camera, so an observation must hold exactly one picture, as uint8 [H, W, 3]; "
            f"it has {_keys(observation)}"
        )
    return names[0]


@cache
def _warn_of_cropping(name: str, seen: Size) -> None:
    log.warning("The camera %s gives %s, which is right only if it is cropped at its centre, not padded.", name, seen)


def _check_size(name: str, given: Size, recorded: Size | None, seen: Size) -> None:
    """A picture of other proportions has been padded or cropped, and would show another view than in training."""
    if given == recorded:
        return
    if given.width >= seen.width and given.height >= seen.height:
        like = recorded or given
        if abs(math.log(given.width * like.height / (given.height * like.width))) <= _ASPECT_SLACK:
            return
    if given == seen:
        return _warn_of_cropping(name, seen)
    wanted = f"of {recorded}, or of those proportions and " if recorded else "of "
    raise HalationError(
        f"the camera {name} gives {given} pixels (width by height); give a picture {wanted}{seen} or more, "
        "that is not padded"
    )
