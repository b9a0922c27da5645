"""Teacher forcing: each block of a clip is denoised at a level of its own, after the true blocks before it."""

import math
from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.special import ndtri

from halation.data.batch import Batch, Clips
from halation.errors import HalationError
from halation.models import Denoiser
from halation.models.causal.model import BlockCausalModel
from halation.objectives.base import StepOutput
from halation.objectives.flow_matching import FlowKeys, FlowMatching, noised_at
from halation.sections import validate

_LEVELS = 1000
_BLOCK_LEVELS, _CONTEXT = range(2)  # streams of a sample's seed


class ForcingKeys(FlowKeys):
    weighted: bool = True
    context_noise: float = Field(default=0.0, ge=0, le=1)


def require_causal(model: Denoiser) -> BlockCausalModel:
    if not isinstance(model, BlockCausalModel):
        raise HalationError("this kind trains a block-causal Wan; set model.causal.frames_per_block")
    return model


class TeacherForcing(FlowMatching):
    """`weighted` favours the middle levels. The past is noised up to `context_noise`, so that errors do not pile up."""

    def __init__(self, model: Denoiser, noise: dict[str, Any] | None = None, **keys: Any) -> None:
        super().__init__(model, {"distribution": "uniform"} | (noise or {}))
        self._model, self._settings = require_causal(model), validate(ForcingKeys, keys)
        self._mean_weight = float(_bell(self._sigma(torch.arange(_LEVELS) / _LEVELS + 0.5 / _LEVELS)).mean())

    def loss(self, role: str, batch: Batch, latents: Clips) -> StepOutput:
        model, block = self._model, self._model.causal.frames_per_block
        inputs = model.prepare(batch, latents, rng := model.rng(batch, latents))
        draws = rng.uniform(_BLOCK_LEVELS, 2, inputs.shapes[0][1] // block).repeat_interleave(block, dim=2)
        sigma = self._sigma(draws[:, 0])
        noised = noised_at(model, batch, inputs, rng, sigma)
        if most := self._settings.context_noise:
            inputs = replace(
                inputs, clean=noised_at(model, batch, inputs, rng.fork(_CONTEXT), most * draws[:, 1]).noisy
            )
        if self._settings.weighted:
            weights = inputs.per_token(_bell(sigma) / self._mean_weight)
            noised = noised._replace(weights=weights if noised.weights is None else weights * noised.weights)
        prediction = model.predict(inputs, noised.noisy, sigma)
        return self.regress(noised._replace(sigma=sigma.mean(1)), prediction, noised.velocity)

    def _sigma(self, uniform: Tensor) -> Tensor:
        """The highest of the levels is pure noise, which is where sampling starts."""
        share = ((uniform * _LEVELS).floor() + 1).clamp(max=_LEVELS) / _LEVELS
        return self.noise.sigma(ndtri(share), self._model.shift, self._model.noise_range)


def _bell(sigma: Tensor) -> Tensor:
    return ((-2 * (sigma - 0.5).square()).exp() - math.exp(-0.5)).clamp(min=0)
