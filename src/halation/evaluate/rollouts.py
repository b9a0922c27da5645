"""Run a policy in a Gymnasium environment, and count its successes."""

import logging
import math
import sys
from collections.abc import Mapping
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from halation import files
from halation.data.observations import TASK, by_feature, pictures_in
from halation.errors import HalationError, first_line, require_extra
from halation.media import write_mp4
from halation.run.importing import search_working_directory
from halation.run.policy import Policy
from halation.terminal import progress

FIRST_SEED = 1_000_000  # Demonstrations are usually recorded on seeds from 0 up.

_SUCCESS_KEYS = ("is_success", "success")
_VIDEOS, _VIDEO_HEIGHT = 3, 128
_CONFIDENCE = 0.95
_MAX_STEPS = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    env: str
    episodes: int = 50
    max_steps: int | None = None  # of an episode; by default the environment's own limit, if it has one
    actions_per_chunk: int | None = None
    prompt: str | None = None
    renames: Mapping[str, str] = field(default_factory=dict)


def _open_env(trial: Trial) -> Any:
    require_extra("gymnasium", "robot")
    import gymnasium

    search_working_directory()
    try:
        return gymnasium.make(trial.env, max_episode_steps=trial.max_steps)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise HalationError(
            f"--env: cannot make {trial.env}: {first_line(error)}\nIf a module registers it, write --env module:ID."
        ) from error


def success_rate(policy: Policy, trial: Trial, seed: int, videos: Path | None) -> dict[str, Any]:
    """Episode k is reset with the seed `FIRST_SEED + seed + k`. The first few are kept as the cameras showed them."""
    if trial.prompt is not None and TASK in trial.renames.values():
        raise HalationError(f"both --prompt and --rename give the {TASK}; leave out one of them")
    policy.rename(trial.renames)
    first, verdicts, clips = FIRST_SEED + seed, [], [list[np.ndarray]() for _ in range(_VIDEOS if videos else 0)]
    # Simulators print, and standard output may have to hold JSON alone.
    with (
        redirect_stdout(sys.stderr),
        closing(_open_env(trial)) as env,
        progress("Episodes", trial.episodes) as advance,
    ):
        space, made = env.action_space, (len(policy.facts.action_names),)
        if space.shape != made or not hasattr(space, "low"):
            raise HalationError(f"{trial.env} takes actions from {space}; the policy needs a Box of {made}")
        limit = env.spec.max_episode_steps or _MAX_STEPS
        for number in range(trial.episodes):
            frames = clips[number] if number < len(clips) else None
            verdicts.append(_episode(env, policy, trial, first + number, limit, frames))
            advance()
    if set(verdicts) == {None}:
        raise HalationError(
            f"in {trial.episodes} episodes, {trial.env} never says whether it succeeded; put is_success into the "
            "info of its steps"
        )
    successes = list(map(bool, verdicts))
    return {
        "env": trial.env,
        "episodes": trial.episodes,
        "first_seed": first,
        "max_steps": limit,
        "actions_per_chunk": policy.actions_per_chunk,
        "prompt": trial.prompt,
        "success_rate": sum(successes) / trial.episodes,
        "success_interval": wilson_interval(sum(successes), trial.episodes),
        "successes": successes,
        "videos": _write_videos(videos, clips, policy.facts.action_fps) if videos else [],
    }


def wilson_interval(successes: int, trials: int) -> list[float]:
    """Unlike the normal approximation, it holds for few trials and for rates near 0 and 1."""
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    centre, reach = successes + z**2 / 2, z * math.sqrt(successes * (1 - successes / trials) + z**2 / 4)
    return [min(max((centre + sign * reach) / (trials + z**2), 0), 1) for sign in (-1, 1)]


def _episode(
    env: Any, policy: Policy, trial: Trial, seed: int, limit: int, frames: list[np.ndarray] | None
) -> bool | None:
    """Return whether it succeeded, which ends it, or None if it never said. `frames` gains what the policy saw."""
    policy.reset()
    (seen, _), space, verdicts, is_over = env.reset(seed=seed), env.action_space, list[bool](), False
    for step in count(1):
        try:
            observation = by_feature(seen, policy.robot, trial.renames)
            if frames is not None:
                frames.append(pictures_in(observation, policy.robot))
            if is_over:
                break
            action = policy.select_action(seen if trial.prompt is None else {**seen, TASK: trial.prompt})
        except HalationError as error:
            remedy = "--rename gives a key of the environment another name, and --prompt gives an instruction"
            raise HalationError(f"{trial.env}, with the seed {seed}: {error}\n{remedy}.") from error
        seen, _, terminated, truncated, info = env.step(action.clip(space.low, space.high).astype(space.dtype))
        verdicts = [bool(info[key]) for key in _SUCCESS_KEYS if key in info] or verdicts
        is_over = any(verdicts) or terminated or truncated or step == limit
    return any(verdicts) if verdicts else None


def _write_videos(folder: Path, clips: list[list[np.ndarray]], fps: float) -> list[str]:
    written = []
    try:
        for number, frames in enumerate(clips):
            with files.writing(path := folder / f"episode_{number}.mp4"):
                path.unlink(missing_ok=True)  # It is of an earlier checkpoint.
            if frames:
                zoom = math.ceil(_VIDEO_HEIGHT / frames[0].shape[1])
                write_mp4(path, np.concatenate(frames).repeat(zoom, 1).repeat(zoom, 2), fps)
                written.append(str(path))
    except HalationError as error:  # Someone else's run can be measured too.
        log.warning("The videos are not kept: %s", error)
    return written
