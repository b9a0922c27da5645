"""The real distillation and rollout, around networks that are small enough to converge in seconds."""

from types import SimpleNamespace

import torch
from torch import nn

from halation.data.batch import stand_in_batch
from halation.flops import Work
from halation.models import Inputs, Prediction
from halation.models.causal.config import CausalConfig
from halation.models.causal.model import BlockCausalModel
from halation.models.causal.rollout import Rollout
from halation.models.recipe import Recipe
from halation.objectives.dmd import DMD

SHAPE = (1, 2, 16, 16)


class Gaussian(BlockCausalModel):
    """The exact velocity of independent normal values, whose mean and spread are its two parameters."""

    causal, shift = CausalConfig(frames_per_block=1), 5.0

    def __init__(self, mean, std, other=None):
        network = nn.ParameterList([torch.tensor(mean), torch.tensor(std).log()])
        super().__init__(None, None, SimpleNamespace(device=torch.device("cpu")), torch.float32, network)
        self.others = (other,)

    def moments(self):
        return self.network

    def prepare(self, batch, latents, rng):
        return Inputs.of_clips(latents, 1, None, self.shift)

    def predict(self, inputs, noisy, sigma):
        mean, log_std = self.moments()
        variance, sigma = (2 * log_std).exp(), inputs.per_token(sigma)
        scaled = (noisy["vision"] - (1 - sigma) * mean) / ((1 - sigma) ** 2 * variance + sigma**2)
        return Prediction({"vision": (sigma - (1 - sigma) * variance) * scaled - mean}, Work())

    def block_of(self, inputs, start):
        return self.prepare(None, torch.zeros(len(inputs.shapes), 1, 1, *SHAPE[2:]), None)

    def with_prompt(self, inputs, name, text, cuts=None):
        return inputs

    def new_cache(self):
        return None

    def step(self, block, noisy, sigma, cache):
        return self.predict(block, noisy, torch.full([len(block.shapes)], sigma))

    def remember(self, block, clean, cache):
        return Work()

    def scorers(self, source, sees):
        return Critic(self), self.others[0]


class Critic(Gaussian):
    """It has a Gaussian for each exit step. A single one could match the moments of their mixture, and no more."""

    def __init__(self, student):
        super().__init__(0.0, 1.0, student)
        self.network = nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False)

    def moments(self):
        return self.network.weight[self.others[0].last_step]


class Student(Gaussian):
    """Its estimate at each of the four levels is a line of its own, which starts as that of the unit normal."""

    def __init__(self, teacher, renoise):
        super().__init__(0.0, 1.0, teacher)
        self.network = nn.Embedding.from_pretrained(torch.tensor([[0.0, 1.0]] * 4), False)
        self.recipe = Recipe(4, 1.0, "", solver="renoise" if renoise else "unipc")

    def step(self, block, noisy, sigma, cache):
        self.last_step = [999, 937, 833, 625].index(round(sigma * 1000))
        offset, gain = self.network.weight[self.last_step]
        return Prediction({"vision": (noisy["vision"] - offset - gain * noisy["vision"]) / sigma}, Work())


def distil_a_gaussian(mean, std, renoise, steps=1000):
    """Return the values that the student then samples in its four steps."""
    objective = DMD(student := Student(Gaussian(mean, std), renoise), student_every=2)
    rates = {"model": 0.06, "critic": 0.1}
    optimizers = {role: torch.optim.Adam(objective.models[role].parameters(), betas=(0.5, 0.99)) for role in rates}
    for step in range(steps):
        objective.take_turn(step)
        batch = stand_in_batch(range(4 * step, 4 * step + 4), torch.device("cpu"), 0)
        for role in objective.roles(step + 1):
            optimizers[role].param_groups[0]["lr"] = rates[role] * (1 - step / steps)
            optimizers[role].zero_grad()
            objective.loss(role, batch, torch.zeros(4, *SHAPE))["sample_losses"].mean().backward()
            optimizers[role].step()
    block, random = student.prepare(None, torch.zeros(64, *SHAPE), None), torch.Generator().manual_seed(0)
    with torch.no_grad():
        noise = torch.randn(4, *block.clean["vision"].shape, generator=random)
        return Rollout(student, student.recipe).denoise([block], lambda step: {"vision": noise[step]})["vision"].numpy()
