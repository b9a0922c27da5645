"""Meta-World's tasks as a real robot would meet them: through two cameras, and its own hand and gripper.

`python -m meta_world DIR` records the scripted expert, and `--env meta_world:Cameras/drawer-open-v3` runs a task.
"""

import argparse
import os
import warnings
from pathlib import Path

os.environ.setdefault("MUJOCO_GL", "osmesa")  # MuJoCo reads it when it is imported. This one needs no screen or GPU.

import gymnasium as gym
import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP
from record_episodes import record

CAMERAS = {"observation.images.top": "topview", "observation.images.wrist": "gripperPOV"}
STATE, OWN_VALUES = "observation.state", 4  # The other 35 values place the objects and the goal.
SIDE, MAX_STEPS = 64, 200


class ThroughCameras(gym.Env):
    def __init__(self, task):
        self.world, self.expert = ALL_V3_ENVIRONMENTS[task](), ENV_POLICY_MAP[task]()
        # Meta-World would otherwise keep its objects in one place, and hide the goal from its own expert.
        self.world._set_task_called, self.world._freeze_rand_vec, self.world.seeded_rand_vec = True, False, True
        self.world._partially_observable = False
        vars(self.world).pop("sawyer_observation_space", None)
        self.world.model.vis.quality.offsamples = 0
        self.renderer = mujoco.Renderer(self.world.model, SIDE, SIDE)
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.renderer.scene.flags[effect] = False  # They take four fifths of a picture's time.
        pictures = {name: gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8) for name in CAMERAS}
        self.observation_space = gym.spaces.Dict(pictures | {STATE: gym.spaces.Box(-2, 2, (OWN_VALUES,))})
        self.action_space = self.world.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world.np_random = self.np_random
        self.truth, _ = self.world.reset()
        return self.observe(), {}

    def step(self, action):
        self.truth, reward, terminated, truncated, info = self.world.step(np.clip(action, -1, 1))
        return self.observe(), reward, terminated, truncated, {"is_success": bool(info["success"])}

    def observe(self):
        return {name: self.picture(x) for name, x in CAMERAS.items()} | {STATE: np.float32(self.truth[:OWN_VALUES])}

    def picture(self, camera):
        self.renderer.update_scene(self.world.data, camera)
        return self.renderer.render().copy()

    def close(self):
        self.renderer.close()


def expert(env):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It warns of the clipping that follows.
        return np.clip(env.unwrapped.expert.get_action(env.unwrapped.truth.copy()), -1, 1).astype(np.float32)


for name in ENV_POLICY_MAP.keys() & ALL_V3_ENVIRONMENTS.keys():
    gym.register(f"Cameras/{name}", ThroughCameras, max_episode_steps=MAX_STEPS, kwargs={"task": name})

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--task", default="drawer-open-v3", choices=sorted(ENV_POLICY_MAP), metavar="TASK")
    parser.add_argument("--episodes", type=int, default=50)
    options = parser.parse_args()
    with gym.make(f"Cameras/{options.task}") as env:
        instruction, fps = options.task.removesuffix("-v3").replace("-", " "), round(1 / env.unwrapped.world.dt)
        print(f"Recorded {record(env, expert, options.out, options.episodes, instruction, fps)} episodes.")
