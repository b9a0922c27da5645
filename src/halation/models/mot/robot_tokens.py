"""A robot's state and actions as rows of tokens. Both pass through the projections of actions."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR
from halation.models.acting import robot_of
from halation.models.mot.tokens import Part, action_tokens, grid_places, patch_grid
from halation.models.tasks import Task
from halation.transfers import to_device


class RobotEncoder:
    """In each method, `name` is what an error calls the sample."""

    def __init__(self, facts: DataFacts, width: int, base_fps: float, device: torch.device) -> None:
        self.robot = robot = robot_of(facts)
        self._facts, self._width, self._base_fps, self._device = facts, width, base_fps, device
        self.features, self.state_rows = len(robot.actions.mean), math.ceil(robot.state_features / width)
        self.seen_latents = 1 + robot.history // TEMPORAL_FACTOR

    def rows(self, steps: int) -> int:
        """Return the tokens of a sample with so many actions. In training, a chunk that is cut short is padded."""
        return steps and self.state_rows + max(steps, self.robot.chunk if self._facts.robot else 0)

    def with_actions(
        self, name: str, task: Task, vision: Part, shape: torch.Size, actions: Tensor, state: Tensor | None, pads: bool
    ) -> dict[str, Part]:
        """Return the parts of a sample whose latents have `shape`. The state is a clean row before the actions."""
        states, steps, robot = self._states(name, state), len(actions), self.robot
        taken = actions.float().numpy(force=True)
        if pads and self._facts.robot and steps < robot.chunk:
            taken = taken[np.minimum(np.arange(robot.chunk), steps - 1)]
        scaled = to_device(robot.encode_actions(taken, states[-1]), self._device, torch.float32)
        part = action_tokens(scaled, self._facts.action_fps, self._width, task.actions == "given", self._base_fps)
        if steps < len(taken):
            # Padding is noised like the rest, or the network could read the end of the episode from it.
            part = part._replace(counted=part.loss_mask & self._first(steps, len(taken)))
        if self._facts.robot:
            part = self._after_state(part, states, task)
        if not task.has_video:
            vision = vision._replace(positions=grid_places(patch_grid(*shape[1:])))
        return {"vision": vision, "action": part}

    def decode(self, values: Tensor, state: Tensor | None) -> Tensor:
        """Return the actions among a sample's rows, in the dataset's units."""
        present, features = self._states("the prompt", state)[-1], values[:, : self.features].numpy(force=True)
        return to_device(self.robot.decode_actions(features, present), self._device)

    def check(self, name: str, actions: Tensor) -> None:
        names = self._facts.action_names
        if actions.ndim != 2 or actions.shape[1] != (columns := len(self.robot.relative)):
            raise HalationError(
                f"{name}: the actions have the shape {[*actions.shape]}; "
                f"give [steps, {len(self.robot.relative)}], with the columns {', '.join(names)}"
            )
        if not actions.isfinite().all():
            step, column = divmod(int((~actions.isfinite()).flatten().nonzero()[0]), columns)
            raise HalationError(
                f"{name}: step {step} of the action {names[column]} is {actions[step, column]}; give finite actions"
            )

    def _states(self, name: str, state: Tensor | None) -> np.ndarray:
        shape = (self.robot.history, len(self.robot.state.angles))
        states = state.float().numpy(force=True) if shape[1] and state is not None else np.empty((shape[0], 0), "f")
        if states.shape != shape or not np.isfinite(states).all():
            columns = ", ".join(column for column, _ in self.robot.state_columns)
            raise HalationError(f"{name}: the state must be finite, of the shape {[*shape]}, and hold {columns}")
        return states

    def _after_state(self, actions: Part, states: np.ndarray, task: Task) -> Part:
        """The state fills its rows from the right, so that it shares as few weights with the actions as it can."""
        rows, steps, features = self.state_rows, len(actions.values), self.robot.encode_state(states)
        values = np.pad(features, (rows * self._width - len(features), 0)).reshape(rows, self._width)
        if task.has_video:
            now = (self.robot.history - 1) / self.robot.fps * self._base_fps / TEMPORAL_FACTOR
            times = actions.positions
        else:
            now, times = self.seen_latents, grid_places((steps + 1, 1, 1))[1:]
        return Part(
            torch.cat([to_device(values, self._device, torch.float32), actions.values]),
            F.pad(actions.loss_mask, (0, 0, rows, 0)),
            torch.cat([grid_places((1, 1, rows)), times]) + torch.tensor([now, 0, 0]),
            None if actions.counted is None else F.pad(actions.counted, (0, 0, rows, 0)),
        )

    def within_episode(self, vision: Part, shape: torch.Size, steps: int) -> Part:
        """When only `steps` actions are left, a latent frame counts if the first of its frames was recorded."""
        if not self._facts.robot or steps >= self.robot.chunk:
            return vision
        _, rows, columns = patch_grid(*shape[1:])
        later = math.floor((steps - 1) * self.robot.fps / self._facts.action_fps + 1e-9)
        recorded = self.seen_latents + math.ceil(later / TEMPORAL_FACTOR)
        return vision._replace(counted=vision.loss_mask & self._first(recorded * rows * columns, len(vision.values)))

    def _first(self, count: int, total: int) -> Tensor:
        return torch.arange(total, device=self._device)[:, None] < count
