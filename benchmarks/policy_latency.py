"""The time for a chunk of actions, against a `policy` sample of release 4735337, without guidance.

That release trains its DROID example for one step, and samples it in a process of its own. This one opens the same
run as a policy, and also trains a model of the same sizes on actions alone. The three take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from markdown_table import table

import halation

RELEASE, PICTURE = "4735337", (48, 96, 3)
SAMPLER = """
import sys, time, pathlib, torch
from halation.jobs.saved import open_saved
model, pixels = open_saved(pathlib.Path(sys.argv[1])).load(), torch.zeros(3, 1, 48, 96)
for steps in sys.stdin:
    start = time.perf_counter()
    model.generate("policy", "", pixels=pixels, num_steps=int(steps), cfg_scale=1)
    print(time.perf_counter() - start, flush=True)
"""


def seconds(policy):
    observation = {name: np.zeros(PICTURE, np.uint8) for name, _ in policy.robot.cameras} | {"task": ""}
    policy.reset()
    start = time.perf_counter()
    policy.select_action(observation)
    return time.perf_counter() - start


def compare(sampler, models, steps, rounds):
    policies, times = {name: model.policy(steps) for name, model in models.items()}, []
    for _ in range(1 + rounds):
        print(steps, file=sampler.stdin, flush=True)
        times.append([float(sampler.stdout.readline()), *map(seconds, policies.values())])
    theirs, *ours = map(statistics.median, zip(*times[1:], strict=True))
    cells = {name: f"{1000 * each:.1f} ms ({theirs / each:.1f}x)" for name, each in zip(policies, ours, strict=True)}
    return {"Steps": str(steps), "The release": f"{1000 * theirs:.0f} ms"} | cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("droid", type=Path)
    parser.add_argument("tokenizer", type=Path, help="as examples/mot_droid.yaml fits it")
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 10, 50])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.check_output(["git", "archive", RELEASE, "src", "examples"], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        config, env = folder / "examples/mot_droid.yaml", os.environ | {"PYTHONPATH": str(folder / "src")}
        keys = [f"data.path={options.droid}", f"tokenizer.path={options.tokenizer}"]
        keys += ["data.cache=null", "data.global_batch_size=2", "trainer.max_iter=1", "trainer.validation_iter=0"]
        train = [sys.executable, "-m", "halation", "train", config, *keys, f"job.path_local={folder / 'joint'}"]
        subprocess.run(train, env=env, check=True)
        only = "model.tasks={actions_only: 1, policy: 0, forward_dynamics: 0, inverse_dynamics: 0}"
        alone = halation.train(config, [*keys, only, f"job.path_local={folder / 'alone'}"])
        models = {"The same run": halation.load(folder / "joint"), "Actions alone": halation.load(alone)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", SAMPLER, folder / "joint"], env=env, **pipes) as sampler:
            print(table([compare(sampler, models, steps, options.rounds) for steps in options.steps]))


if __name__ == "__main__":
    main()
