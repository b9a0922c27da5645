"""A trained model as a robot's policy, with the methods of LeRobot's."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np

from halation.data.observations import (
    TASK,
    Observation,
    by_feature,
    check_renames,
    instruction_in,
    pictures_in,
    state_in,
)
from halation.errors import HalationError, check_range, check_sampler
from halation.models import Denoiser
from halation.models.acting import ActingModel, robot_of
from halation.run.saved import Saved

NUM_STEPS = 4


class Policy:
    """Every chunk starts from the noise of `seed`, so it depends on nothing but what the policy is shown."""

    def __init__(self, model: Denoiser, saved: Saved, num_steps: int, actions_per_chunk: int | None, seed: int) -> None:
        for name, value in {"num_steps": num_steps, "actions_per_chunk": actions_per_chunk or 0, "seed": seed}.items():
            if not isinstance(value, Integral):
                raise HalationError(f"{name} must be a whole number, not {value!r}")
        check_sampler(num_steps, None, seed)
        if not (isinstance(model, ActingModel) and model.is_policy):
            raise HalationError(
                "this model chooses no actions; a policy is an OmniMoT that was trained on a robot's data, with policy "
                "or actions_only among model.tasks"
            )
        robot, data = robot_of(model.facts), saved.config.data
        check_range("actions_per_chunk", actions_per_chunk, 1, robot.chunk)
        if not model.facts.robot:  # A run on whole windows has these only in its config.
            camera = next(iter(data.robot.named_cameras), "")
            robot = replace(robot, cameras=[(camera, None)], caption_prefix=data.caption_prefix or "")
        self.robot, self.facts, self.num_steps, self.seed = robot, model.facts, num_steps, seed
        self._model, self.actions_per_chunk = model, actions_per_chunk or robot.chunk
        self._renames: dict[str, str] = {}
        self._last: np.ndarray | None = None
        self._queue: deque[np.ndarray] = deque()
        self._seen: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=robot.lags[0] + 1)

    def rename(self, renames: Mapping[str, str]) -> None:
        """Read these keys of an observation as those features."""
        check_renames(renames, self.robot)
        self._renames = dict(renames)

    def reset(self) -> None:
        """Forget the actions that are left, and the history. Call it before each episode."""
        self._last = None
        self._queue.clear()
        self._seen.clear()

    def select_action(self, observation: Observation) -> np.ndarray:
        """Return float32 [A] in the dataset's units. Call it at every step, with the present observation."""
        instruction, pictures, states = self._read(observation, 1, self.robot.recalled_columns(self._last))
        self._seen.append((pictures, states))
        if not self._queue:
            history = (self._seen[max(len(self._seen) - 1 - lag, 0)] for lag in self.robot.lags)
            pictures, states = map(np.concatenate, zip(*history, strict=True))
            self._queue.extend(self.act(instruction, pictures, states)[: self.actions_per_chunk])
        self._last = self._queue.popleft()
        return self._last.copy()

    def predict_action_chunk(self, observation: Observation) -> np.ndarray:
        """Return float32 [chunk, A], and remember nothing. With a history, each array holds all of it, oldest first."""
        return self.act(*self._read(observation, self.robot.history, {}))

    def act(self, instruction: str, pictures: np.ndarray, states: np.ndarray) -> np.ndarray:
        actions = self._model.act(instruction, pictures, states, self.num_steps, self.seed)
        if not np.isfinite(actions).all():
            raise HalationError("the policy's actions are not finite; check the state's units, and the run's losses")
        return actions

    def _read(self, observation: Observation, count: int, known: Observation) -> tuple[str, np.ndarray, np.ndarray]:
        robot, named = self.robot, {**known, **by_feature(observation, self.robot, self._renames)}
        pictures, states, default = pictures_in(named, robot, count), state_in(named, robot, count), robot.instruction
        if default is None and not self.facts.robot and TASK not in named:
            self._model.warn_once(f"The run has not kept its instruction, so without {TASK} it gets an empty one.")
            default = ""
        return instruction_in(named, default, robot.caption_prefix), pictures, states
