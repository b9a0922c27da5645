"""A policy's success rate beside its demonstrator's, a plain behaviour-cloning network's, and its own when blinded.

The environment is `module:ID`, and the module has the demonstrator as `expert`. Run this script with
PYTHONPATH=examples. All rows have the same unseen seeds.
The network is a small CNN with an MLP that regresses the same chunks from the pixels and the state, trained on the
same episodes for as many steps of the same size. With --ablate, the policy is trained again without each input.
"""

import argparse
import importlib
from pathlib import Path

import gymnasium
import numpy as np
import torch
from markdown_table import table
from record_episodes import demonstrate
from torch import nn

import halation
from halation.data.samples import View
from halation.evaluate import open_run
from halation.evaluate.rollouts import FIRST_SEED, Trial, success_rate, wilson_interval


class Cloning(nn.Module):
    def __init__(self, robot, picture):
        super().__init__()
        convs = (nn.Conv2d(*widths, 4, 2, 1) for widths in ((3, 16), (16, 32), (32, 32)))
        self.eyes = nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ReLU())), nn.Flatten())
        self.shape, seen = (robot.chunk, len(robot.actions.mean)), self.eyes(picture.movedim(-1, 1) / 1.0).shape[1]
        self.summary = nn.Sequential(nn.Linear(seen, 128), nn.LayerNorm(128))
        hidden = (nn.Linear(128 + robot.state_features, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.head = nn.Sequential(*hidden, nn.Linear(256, np.prod(self.shape)))

    def forward(self, pictures, states):
        seen = self.summary(self.eyes(pictures.movedim(-1, 1) / 127.5 - 1))
        return self.head(torch.cat([seen, states], 1)).unflatten(1, self.shape)


def training_steps(subject, robot):
    """Yield each step's present picture, its state, its chunk, and which of the chunk's actions were recorded."""
    for sample in map(subject.dataset.samples.__getitem__, subject.order.training):
        for window, clip in enumerate(sample.read_run(range(len(sample.starts)), [robot.history - 1])):
            state, actions = sample.read_state(View(window)), sample.read_actions(View(window))
            chunk = np.pad(robot.encode_actions(actions, state[-1]), [(0, robot.chunk - len(actions)), (0, 0)])
            yield clip[0], robot.encode_state(state), chunk, np.arange(robot.chunk)[:, None] < len(actions)


def cloned(subject, robot):
    """Return what takes the place of `Policy.act`, and the mean of the training pictures."""
    pictures, states, chunks, recorded = map(
        torch.from_numpy, map(np.stack, zip(*training_steps(subject, robot), strict=True))
    )
    torch.manual_seed(0)
    network, steps = Cloning(robot, pictures[:1]), subject.saved.step
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for rows in torch.randint(len(pictures), (steps, subject.saved.config.data.global_batch_size)):
        optimizer.zero_grad()
        ((network(pictures[rows], states[rows]) - chunks[rows]).abs() * recorded[rows]).mean().backward()
        optimizer.step()
        schedule.step()

    def act(instruction, seen, state):
        chunk = network(torch.from_numpy(seen[-1:]), torch.from_numpy(robot.encode_state(state))[None])[0]
        return robot.decode_actions(chunk.numpy(force=True), state[-1])

    return act, pictures.float().mean(0).byte().numpy()


def ablations(subject, out):
    robot, config = subject.saved.config.data.robot, subject.saved.config.model_dump(mode="json")
    changes = {"the state": "state=[]"}
    changes |= {name: f"cameras=[{','.join(x for x in robot.cameras if x != name)}]" for name in robot.cameras}
    for number, (name, change) in enumerate(changes.items()):
        run = halation.train(config, [f"job.path_local={out / str(number)}", f"data.robot.{change}"])
        yield f"Trained without `{name}`".replace("`the state`", "the state"), halation.load(run).policy()


def row(name, successes):
    low, high = wilson_interval(sum(successes), len(successes))
    found = {"Who acts": name, "Success": f"{np.mean(successes):.0%}", "95% interval": f"{low:.0%} to {high:.0%}"}
    print(found, flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--env", required=True)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--ablate", type=Path, metavar="DIR", help="a folder for those runs")
    options = parser.parse_args()
    subject, model = open_run(options.run), halation.load(options.run)

    def measure(name, policy, act=None):
        policy.act = act or policy.act
        return row(name, success_rate(policy, Trial(options.env, options.episodes), 0, None)["successes"])

    expert, own = importlib.import_module(options.env.partition(":")[0]).expert, model.policy()
    with gymnasium.make(options.env) as env:
        rows = [row("The demonstrator", [demonstrate(env, expert, FIRST_SEED + k)[1] for k in range(options.episodes)])]
    rows.append(measure("The policy", own))
    act, mean_picture = cloned(subject, own.robot)
    rows.append(measure("Behaviour cloning", model.policy(), act))
    for name, shown in {"black pictures": 0, "the mean picture": mean_picture}.items():

        def blinded(instruction, pictures, state, shown=shown):
            return own.act(instruction, np.zeros_like(pictures) + shown, state)

        rows.append(measure(f"The policy, shown {name}", model.policy(), blinded))
    rows += [measure(*each) for each in ablations(subject, options.ablate)] if options.ablate else []
    print(table(rows))


if __name__ == "__main__":
    main()
