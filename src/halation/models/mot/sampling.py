"""Checking what is asked for, and integrating all modalities of one sample together."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.geometry import Size, check_frames, check_size
from halation.models import flow
from halation.models.mot.attention import TextKeys
from halation.models.mot.network import Prediction
from halation.models.mot.pack import Pack
from halation.models.mot.tasks import TASKS
from halation.models.mot.tokens import Tokens
from halation.sections import suggest


def check_inputs(task: str, pixels: Tensor | None, actions: Tensor | None, facts: DataFacts) -> None:
    if task not in TASKS:
        raise HalationError(f"{task} is not a task; {suggest(task, TASKS)}")
    frames, wanted_actions = TASKS[task]
    if wanted_actions != "none" and not facts.action_mean:
        raise HalationError(f"{task} needs a model that was trained on data with actions, and this one was not")
    wanted_pixels = {"none": None, "first": "a first frame", "all": "a clip"}[frames]
    for name, value, wanted in (
        ("pixels", pixels, wanted_pixels),
        ("actions", actions, "actions" if wanted_actions == "given" else None),
    ):
        if wanted and value is None:
            raise HalationError(f"{task} starts from {wanted}; give {name}")
        if not wanted and value is not None:
            raise HalationError(f"{task} takes no {name}; leave them out, or choose another task")
    if pixels is not None:
        if pixels.ndim != 4 or len(pixels) != 3 or not pixels.numel():
            raise HalationError(f"pixels must have the shape [3, frames, height, width], not {[*pixels.shape]}")
        if not pixels.is_floating_point() or not pixels.isfinite().all():
            raise HalationError("pixels must be finite floats; scale 8-bit pixels with x / 127.5 - 1")


def resolve_clip(
    task: str,
    size: Size | None,
    frames: int | None,
    fps: float | None,
    pixels: Tensor | None,
    facts: DataFacts,
    factor: int,
) -> tuple[Size, int, float]:
    """Size, frames and frame rate: as asked, else those of `pixels`, else the data's."""
    if pixels is not None:
        found = Size(pixels.shape[3], pixels.shape[2])
        if size not in (None, found):
            raise HalationError(f"the pixels are {found}, but the size asked for is {size}; resize them")
        size = found
    size = Size(*(size or facts.size))
    check_size(size, factor, "the size", "the tokenizer's compression")
    if task == "text_to_image":
        if frames not in (None, 1):
            raise HalationError(f"text_to_image makes one frame, not {frames}; use text_to_video")
        return size, 1, 0.0
    if pixels is not None and TASKS[task].given_frames == "all":
        if frames not in (None, pixels.shape[1]):
            raise HalationError(f"the clip has {pixels.shape[1]} frames, but {frames} are asked for; trim it")
        frames = pixels.shape[1]
    frames, fps = check_frames(facts.frames if frames is None else frames), facts.fps if fps is None else fps
    if frames == 1 or not 0 < fps < math.inf:
        raise HalationError(f"{task} needs 5 frames or more and a frame rate above 0; got {frames} and {fps}")
    return size, frames, fps


def resolve_actions(task: str, actions: Tensor | None, frames: int, fps: float, facts: DataFacts) -> Tensor | None:
    """The given actions, or a stand-in of the right shape for those that are to be generated."""
    if TASKS[task].actions == "none":
        return None
    steps = round((frames - 1) / fps * facts.action_fps)
    window = f"{frames} frames at {fps:g} fps span {steps} actions at {facts.action_fps:g} Hz"
    if not steps:
        raise HalationError(f"{window}; ask for more frames")
    if actions is not None and actions.ndim == 2 and len(actions) != steps:
        raise HalationError(f"{window}, but {len(actions)} are given; change one or the other")
    return torch.zeros(steps, len(facts.action_mean)) if actions is None else actions


def denoise(
    network: Callable[..., Prediction],
    pack: Pack,
    parts: Mapping[str, Tokens],
    noise: Mapping[str, Tensor],
    steps: int,
    shift: float,
    cfg_scale: float,
) -> dict[str, Tensor]:
    """The finished tokens. `pack` holds `parts` under the prompt and, for guidance, again under the empty one."""
    copies = len(pack.layout.und_lengths)
    text_keys: Sequence[TextKeys] = ()

    def unflatten(x: Tensor) -> dict[str, Tensor]:
        pieces = x[0].split([part.values.numel() for part in parts.values()])
        return {name: piece.view_as(part.values) for (name, part), piece in zip(parts.items(), pieces, strict=True)}

    def velocity(x: Tensor, sigma: Tensor) -> Tensor:
        nonlocal text_keys
        values = pack.values | {name: value.repeat(copies, 1) for name, value in unflatten(x).items()}
        prediction = network(pack, values, sigma.expand(copies), text_keys)
        text_keys = prediction.text_keys
        masked = [(prediction.velocities[name] * pack.unknown[name]).view(copies, -1) for name in parts]
        both = torch.cat(masked, dim=1)
        return both if copies == 1 else both[1:] + cfg_scale * (both[:1] - both[1:])

    start = torch.cat([noise[name].where(part.unknown, part.values).flatten() for name, part in parts.items()])
    return unflatten(flow.integrate(velocity, start[None], steps, shift))
