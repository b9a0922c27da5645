"""What the trainer needs of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from halation.data.batch import Batch, Clips
from halation.flops import Work
from halation.models import Denoiser

MODEL = "model"  # the role that is averaged, validated, sampled and exported


class StepOutput(TypedDict):
    sample_losses: Tensor  # [B]
    sigma: Tensor  # [B]
    work: Work  # of the whole micro-batch, although a sequence group shares it
    metrics: NotRequired[dict[str, Tensor]]  # each [B], and NaN for a sample that lacks it


def expert_losses(model: Denoiser) -> Sequence[str]:
    """Name the losses of experts that take turns, in their order. A model that trains one network has none."""
    return ("loss_high_noise", "loss_low_noise") if len(model.noise_ranges) > 1 else ()


class Objective(ABC):
    """The constructor gets the run's model on the meta device, and the other keys of the `objective` section.

    It may add further roles to `models`. The run then allocates them all, and gives each that is not frozen an
    optimizer.
    """

    reads_pixels = True  # Without them its latents are zeros, and prompts alone will do as data.
    calls_by_block = False  # whether a longer clip takes more calls of a network, in which all ranks must join

    def __init__(self, model: Denoiser) -> None:
        self.models = {MODEL: model}

    def roles(self, step: int) -> Sequence[str]:
        """Return the roles that optimizer step `step` updates. Steps are counted from 1."""
        return [MODEL]

    def typical_steps(self) -> list[tuple[int, str, float]]:
        """Return each kind of work for a plan: a turn at which it is done, its role, and its share of the steps."""
        return [(0, role, 1.0) for role, model in self.models.items() if not model.is_frozen]

    def take_turn(self, turn: int) -> None:
        """Tell the models how many steps are done. That chooses the expert of one that has two."""
        for model in self.models.values():
            model.turn = turn

    @abstractmethod
    def loss(self, role: str, batch: Batch, latents: Clips) -> StepOutput:
        """Return a loss for each sample. All that is random in it must come from `Denoiser.rng`."""

    def held_out(self, batch: Batch, latents: Clips, role: str = MODEL) -> StepOutput:
        """Return the role's output with the mean of its experts' losses, which does not depend on whose turn it is."""
        model, outputs = self.models[role], []
        was = model.turn
        for turn in range(len(model.noise_ranges)):
            self.take_turn(turn)
            outputs.append(self.loss(role, batch, latents))
        self.take_turn(was)
        first, losses = outputs[0], torch.stack([output["sample_losses"] for output in outputs])
        first["sample_losses"] = losses.mean(0)
        if names := expert_losses(model):
            first["metrics"] = first.get("metrics", {}) | dict(zip(names, losses, strict=True))
        return first

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self.models.values():
                stack.enter_context(model.evaluating())
            yield
