"""What a policy needs of a model."""

from abc import ABC, abstractmethod

import numpy as np

from halation.data.batch import DataFacts
from halation.data.robot import RobotFacts, plain_robot
from halation.data.scaling import Scaling


class ActingModel(ABC):
    facts: DataFacts

    @property
    @abstractmethod
    def is_policy(self) -> bool:
        """Whether it was trained to choose actions."""

    @abstractmethod
    def act(self, instruction: str, pictures: np.ndarray, state: np.ndarray, num_steps: int, seed: int) -> np.ndarray:
        """Return float32 [chunk, A] for uint8 [history,H,W,3] and [history, S], all in the dataset's units."""


def robot_of(facts: DataFacts) -> RobotFacts:
    """A run on whole windows keeps only the scale of its actions."""
    if facts.robot:
        return facts.robot
    chunk = round((facts.frames - 1) / facts.fps * facts.action_fps) if facts.fps else 0
    scaling = Scaling([None] * len(facts.action_mean), facts.action_mean, facts.action_std)
    return plain_robot(facts.size, facts.frames, facts.fps, chunk, scaling)
