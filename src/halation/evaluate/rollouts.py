"""Run a policy in a Gymnasium environment, and count its successes."""

import logging
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from halation.data.observations import TASK, flattened, pictures_in
from halation.errors import HalationError, first_line, require_extra
from halation.media import write_mp4
from halation.run.importing import search_working_directory
from halation.run.policy import Policy
from halation.terminal import progress

FIRST_SEED = 1_000_000  # Demonstrations are usually recorded on seeds from 0 up.

_SUCCESS_KEYS = ("is_success", "success")
_LEROBOT_NAMES = {"pixels": "observation.image", "agent_pos": "observation.state"}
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


def _open_env(name: str) -> Any:
    require_extra("gymnasium", "robot")
    import gymnasium

    search_working_directory()
    try:
        return gymnasium.make(name)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise HalationError(
            f"--env: cannot make {name}: {first_line(error)}\nIf a module registers it, write --env module:ID."
        ) from error


def success_rate(policy: Policy, trial: Trial, seed: int, videos: Path | None) -> dict[str, Any]:
    """Episode k is reset with the seed `FIRST_SEED + seed + k`. The first few are kept as the cameras showed them."""
    first, successes, written = FIRST_SEED + seed, [], []
    with closing(_open_env(trial.env)) as env, progress("Episodes", trial.episodes) as advance:
        for number in range(trial.episodes):
            frames: list[np.ndarray] | None = [] if videos and number < _VIDEOS else None
            successes.append(_episode(env, policy, trial, first + number, frames))
            if videos and frames:
                written += _kept(videos / f"episode_{number}.mp4", np.concatenate(frames), policy.facts.action_fps)
            advance()
    return {
        "env": trial.env,
        "episodes": trial.episodes,
        "first_seed": first,
        "actions_per_chunk": policy.actions_per_chunk,
        "success_rate": sum(successes) / trial.episodes,
        "success_interval": wilson_interval(sum(successes), trial.episodes),
        "successes": successes,
        "videos": written,
    }


def wilson_interval(successes: int, trials: int) -> list[float]:
    """Unlike the normal approximation, it holds for few trials and for rates near 0 and 1."""
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    centre, reach = successes + z**2 / 2, z * math.sqrt(successes * (1 - successes / trials) + z**2 / 4)
    return [min(max((centre + sign * reach) / (trials + z**2), 0), 1) for sign in (-1, 1)]


def _episode(env: Any, policy: Policy, trial: Trial, seed: int, frames: list[np.ndarray] | None) -> bool:
    """Return whether it succeeded, which ends it. `frames` gains what the policy was shown."""
    limit = trial.max_steps or (env.spec and env.spec.max_episode_steps) or _MAX_STEPS
    if (wanted := env.action_space.shape) != (made := (len(policy.facts.action_names),)):
        raise HalationError(f"{trial.env} takes actions of the shape {wanted}, and the policy's have {made}")
    policy.reset()
    (seen, _), verdicts, is_over = env.reset(seed=seed), [], False
    for step in count(1):
        observation = _named(seen, trial)
        try:
            if frames is not None:
                frames.append(pictures_in(observation, policy.robot))
            if is_over:
                break
            action = policy.select_action(observation)
        except HalationError as error:
            remedy = "--rename gives a key of the environment another name, and --prompt gives an instruction"
            raise HalationError(f"{trial.env}, with the seed {seed}: {error}\n{remedy}.") from error
        seen, _, terminated, truncated, info = env.step(action)
        verdicts = [bool(info[key]) for key in _SUCCESS_KEYS if key in info] or verdicts
        is_over = any(verdicts) or terminated or truncated or step == limit
    if not verdicts:
        raise HalationError(f"{trial.env} never says whether it succeeded; put is_success into the info of its steps")
    return any(verdicts)


def _named(observation: Any, trial: Trial) -> dict[str, Any]:
    """LeRobot's own environments have other names for their cameras and their state than its datasets."""
    if not isinstance(observation, Mapping):
        raise HalationError(f"{trial.env} must observe a dict of the dataset's features; wrap it so that it does")
    named = flattened(observation, trial.renames)
    usual = {_LEROBOT_NAMES.get(key, key.replace("pixels.", "observation.images.")): x for key, x in named.items()}
    return usual | named | ({} if trial.prompt is None else {TASK: trial.prompt})


def _kept(path: Path, frames: np.ndarray, fps: float) -> list[str]:
    zoom = math.ceil(_VIDEO_HEIGHT / frames.shape[1])
    try:
        write_mp4(path, frames.repeat(zoom, 1).repeat(zoom, 2), fps)
    except HalationError as error:  # Someone else's run can be measured too.
        log.warning("A video is not kept: %s", error)
        return []
    return [str(path)]
