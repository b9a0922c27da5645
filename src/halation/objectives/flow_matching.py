"""Flow matching, also known as rectified flow."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halation.data.batch import LOSS_MASKS, Batch, Clips
from halation.data.rng import SampleRNG
from halation.models import Denoiser, Inputs, Prediction
from halation.models.tokens import Tokens, mask_weights, sum_by_sample
from halation.objectives.base import Objective, StepOutput
from halation.objectives.noise import NoiseConfig
from halation.sections import Section, validate


class Noised(NamedTuple):
    inputs: Inputs
    noisy: Tokens
    sigma: Tensor  # [B], or [B,T]
    velocity: Tokens  # noise - clean
    weights: Tensor | None = None  # of the vision tokens' errors, from the data's masks


class FlowKeys(Section):
    noise: NoiseConfig = NoiseConfig()


class FlowMatching(Objective):
    """An objective with another target can reuse `add_noise` and `regress`."""

    def __init__(self, model: Denoiser, noise: dict[str, Any] | None = None) -> None:
        super().__init__(model)
        self.noise = validate(NoiseConfig, noise, ("noise",))
        for served in model.noise_ranges:
            self.noise.within(served)

    def loss(self, role: str, batch: Batch, latents: Clips) -> StepOutput:
        model = self.models[role]
        noised = self.add_noise(model, batch, latents, model.rng(batch, latents))
        return self.regress(noised, model.predict(noised.inputs, noised.noisy, noised.sigma), noised.velocity)

    def add_noise(self, model: Denoiser, batch: Batch, latents: Clips, rng: SampleRNG) -> Noised:
        inputs = model.prepare(batch, latents, rng)
        return noised_at(model, batch, inputs, rng, self.noise.sigma(rng.levels, inputs.shift, model.noise_range))

    def regress(self, noised: Noised, prediction: Prediction, target: Tokens) -> StepOutput:
        """Add up each modality's mean squared error within a sample and the model's auxiliary losses, by weight."""
        return regress(noised, prediction, target)


def noised_at(model: Denoiser, batch: Batch, inputs: Inputs, rng: SampleRNG, sigma: Tensor) -> Noised:
    noise = model.noise(inputs, rng)
    noisy = {
        name: torch.lerp(clean, noise[name], inputs.per_token(sigma, name)).where(inputs.loss_mask[name], clean)
        for name, clean in inputs.clean.items()
    }
    masks = batch.get("extras", {}).get(LOSS_MASKS)
    weights = mask_weights(masks, inputs.shapes, model.patch_size) if masks else None
    velocity = {name: noise[name] - clean for name, clean in inputs.clean.items()}
    return Noised(inputs, noisy, sigma, velocity, weights)


def regress(noised: Noised, prediction: Prediction, target: Tokens) -> StepOutput:
    inputs, terms = noised.inputs, dict[str, Any]()
    for name, mask in (inputs.loss_mask | inputs.counted).items():
        errors = (prediction.velocity[name] - target[name]).square() * mask
        if name == "vision" and noised.weights is not None:
            errors = errors * noised.weights
        terms[name] = sum_by_sample(errors.sum(1), mask.sum(1), inputs.samples[name], len(inputs.shapes))
    weighted, metrics = [], {}
    for name, (sums, counts) in (terms | prediction.losses).items():
        weighted.append((mean := (sums / counts.clamp(min=1)).float()) * inputs.weights.get(name, 1))
        if name in inputs.weights:
            metrics[f"loss_{name}"] = mean.detach().masked_fill(counts == 0, math.nan)
    output: Any = {"sample_losses": sum(weighted), "sigma": noised.sigma, "work": prediction.work}
    return output | {"metrics": metrics} | prediction.extras
