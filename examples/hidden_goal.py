"""A task that takes two cameras and the state: move a hand to a goal that neither camera shows whole.

One camera shows only how far right the goal lies, and the other only how far up. Neither shows the hand, which the
state gives. `python -m hidden_goal DIR` records demonstrations, and `--env hidden_goal:HiddenGoal-v0` runs the task.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from record_episodes import record

CAMERAS, STATE = ["observation.images.front", "observation.images.side"], "observation.state"
TASK, FPS, SIDE, STEPS = "Reach the goal", 10, 32, 24
REACH, SPEED, NEAR = 0.8, 0.15, 0.1  # The table runs from -1 to 1.


class HiddenGoal(gym.Env):
    """Success is judged at the last step, so a hand that only passes the goal fails."""

    def __init__(self):
        pictures = {name: gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8) for name in CAMERAS}
        self.observation_space = gym.spaces.Dict(pictures | {STATE: gym.spaces.Box(-1, 1, (3,))})
        self.action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.goal, heights = self.np_random.uniform(-REACH, REACH, (3, 2))
        self.pictures = {name: spot(*place) for name, *place in zip(CAMERAS, self.goal, heights, strict=True)}
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.hand = (self.hand + SPEED * np.clip(action, -1, 1)).clip(-1, 1)
        self.steps += 1
        is_over = self.steps == STEPS
        has_succeeded = is_over and bool(np.linalg.norm(self.hand - self.goal) < NEAR)
        return self.observe(), float(has_succeeded), is_over, False, {"is_success": has_succeeded}

    def observe(self):
        """The third value of the state is a gripper that never moves."""
        return {name: x.copy() for name, x in self.pictures.items()} | {STATE: np.float32([*self.hand, 1])}


def spot(across, height):
    """Only `across` tells of the goal. The height is drawn at random."""
    rows, columns = np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    glow = np.exp(-((rows - height) ** 2 + (columns - across) ** 2) / 0.05)
    return (40 + glow[..., None] * [200, 120, 0]).astype(np.uint8)


def expert(env):
    return np.clip((env.unwrapped.goal - env.unwrapped.hand) / (2 * SPEED), -1, 1).astype(np.float32)


if "HiddenGoal-v0" not in gym.registry:
    gym.register("HiddenGoal-v0", HiddenGoal)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--episodes", type=int, default=1000)
    options = parser.parse_args()
    print(f"Recorded {record(HiddenGoal(), expert, options.out, options.episodes, TASK, FPS)} episodes.")
