"""Gymnasium environments that show the pictures of the arm's dataset."""

import gymnasium as gym
from robots import STATE, observation


class Arm(gym.Env):
    """It succeeds at its third step if its seed divides by three, and never ends by itself."""

    def __init__(self, names=None, verdict="is_success", actions=3, most=1e4):
        self.names, self.verdict, self.action_space = names or {}, verdict, gym.spaces.Box(-most, most, (actions,))
        self.observation_space = gym.spaces.Dict({"top": gym.spaces.Discrete(1)})

    def reset(self, *, seed=None, options=None):
        self.seed, self.steps = seed, 0
        print("A simulator's banner")
        PLAYED.append((seed, []))
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        PLAYED[-1][1].append(action)
        is_done = self.steps == 3 and self.seed % 3 == 0
        return self.observe(), 0, False, False, {self.verdict or ("is_success" if is_done else "step"): is_done}

    def observe(self):
        return {self.names.get(key, key): value for key, value in observation(self.steps).items()}


PLAYED = []  # each episode's seed and actions
for name, keywords in {
    "Arm": {},
    "OtherNames": {"names": {"wrist": "hand/camera", STATE: "agent_pos"}, "verdict": "success"},
    "Silent": {"verdict": "reward"},
    "Terse": {"verdict": None, "most": 50},
    "Wide": {"actions": 4},
}.items():
    gym.register(f"{name}-v0", Arm, max_episode_steps=6, disable_env_checker=True, kwargs=keywords)
