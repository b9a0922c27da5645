"""Distribution matching distillation (Yin et al., 2024) of a causal model's own rollouts (Huang et al., 2025)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from halation.data.batch import LOSS_MASKS, Batch, Clips
from halation.data.rng import SampleRNG
from halation.errors import HalationError
from halation.flops import Work
from halation.limits import MAX_CFG_SCALE
from halation.models import Denoiser, Inputs
from halation.models.causal.model import Sees
from halation.models.causal.rollout import Rollout
from halation.models.flow import shift_sigma
from halation.models.tokens import Tokens
from halation.objectives.base import MODEL, Objective, StepOutput
from halation.objectives.flow_matching import Noised, noised_at, regress
from halation.objectives.teacher_forcing import require_causal
from halation.sections import Section, validate

CRITIC, TEACHER = "critic", "teacher"

_LOWEST, _HIGHEST = 0.02, 0.98  # the levels at which the student's clips are scored
_NEGATIVE = "the negative prompt"
_LEVELS, _SCORING, _ROLLOUT = range(3)  # streams of a sample's seed, of which a rollout has one for each step
_STREAMS = 100  # of each role


class MatchingKeys(Section):
    teacher: str | None = Field(default=None, min_length=1)
    attention: Sees | None = None
    cfg_scale: float = Field(default=4.0, ge=0, le=MAX_CFG_SCALE)
    negative_prompt: str | None = None
    student_every: int = Field(default=5, ge=1, le=1000)


class DMD(Objective):
    """The critic learns the student's distribution. The student moves from the critic's estimate to the teacher's."""

    calls_by_block = True

    def __init__(self, model: Denoiser, **keys: Any) -> None:
        super().__init__(model)
        self._student = student = require_causal(model)
        self._settings = settings = validate(MatchingKeys, keys)
        self.models[CRITIC], self.models[TEACHER] = student.scorers(settings.teacher, settings.attention)
        own = settings.negative_prompt
        self._negative = student.recipe.negative_prompt if own is None else own
        student.expect_prompt(_NEGATIVE, self._negative)
        student.condition_dropout = 0.0
        self.reads_pixels = student.trains_on_given_frames

    def roles(self, step: int) -> Sequence[str]:
        return [CRITIC] if step % self._settings.student_every else [MODEL, CRITIC]

    def typical_steps(self) -> list[tuple[int, str, float]]:
        steps, every = self._student.recipe.num_steps, self._settings.student_every
        of_student = [(turn * every, MODEL, 1 / steps / every) for turn in range(steps)]
        return of_student + [(turn, CRITIC, 1 / steps) for turn in range(steps)]

    def loss(self, role: str, batch: Batch, latents: Clips) -> StepOutput:
        student, streams = self._student, _STREAMS * (role == CRITIC)
        if LOSS_MASKS in batch.get("extras", {}):
            raise HalationError(
                "objective.kind=dmd scores generated clips, to which no mask belongs; remove data.masks"
            )
        inputs = student.prepare(batch, latents, rng := student.rng(batch, latents))
        # A role's updates take the exit steps in turn, so all ranks agree on them without a message.
        updates = student.turn // (self._settings.student_every if role == MODEL else 1)
        with torch.set_grad_enabled(torch.is_grad_enabled() and role == MODEL):
            made, work = self._roll_out(inputs, rng, streams, updates % student.recipe.num_steps + 1)
        inputs = replace(inputs, clean={"vision": made.detach()})
        sigma = self._sigma(inputs, rng.uniform(streams + _LEVELS, inputs.shapes[0][1]))
        noised = noised_at(student, batch, inputs, rng.fork(streams + _SCORING), sigma)
        if role == MODEL:
            output = self._match(made, noised)
        else:
            output = regress(noised, self.models[CRITIC].predict(inputs, noised.noisy, sigma), noised.velocity)
        output["sigma"] = sigma.mean(1)
        output["work"] = replace(output["work"] + work, tokens=len(made) * (role == CRITIC))
        return output

    def _roll_out(self, inputs: Inputs, rng: SampleRNG, streams: int, stop: int) -> tuple[Tensor, Work]:
        """Return the student's clips as tokens. No gradient passes through the cache."""
        student, samples, frames = self._student, len(inputs.shapes), inputs.shapes[0][1]
        rollout, blocks = Rollout(student, student.recipe), []
        starts = range(0, frames, student.causal.frames_per_block)
        steps = range(stop if student.recipe.solver == "renoise" else 1)
        noises = [student.noise(inputs, rng.fork(streams + _ROLLOUT + step))["vision"] for step in steps]

        def noise(place: int, step: int) -> Tokens:
            return {"vision": noises[step].unflatten(0, (samples, len(starts), -1))[:, place].flatten(0, 1)}

        for place, start in enumerate(starts):
            block = [student.block_of(inputs, start)]
            made = rollout.denoise(block, partial(noise, place), stop)
            blocks.append(made["vision"].unflatten(0, (samples, -1)))
            if start != starts[-1]:
                rollout.remember(block, made)
        return torch.cat(blocks, dim=1).flatten(0, 1), rollout.work

    def _sigma(self, inputs: Inputs, uniform: Tensor) -> Tensor:
        """Return [B,T]: one level for a clip, or one for each block if its first frame may be given."""
        block = self._student.causal.frames_per_block
        by_block = self.reads_pixels and getattr(self.models[TEACHER], "sees", None) != "bidirectional"
        shares = uniform[:, ::block].repeat_interleave(block, 1) if by_block else uniform[:, :1].expand_as(uniform)
        return shift_sigma(shares, inputs.shift).clamp(_LOWEST, _HIGHEST)

    def _match(self, made: Tensor, noised: Noised) -> StepOutput:
        """The loss is built so that its gradient is the scaled difference of the estimates. Its value tells little."""
        inputs, noisy, sigma = noised.inputs, noised.noisy, noised.sigma
        scale, mask = self._settings.cfg_scale, inputs.loss_mask["vision"]
        with torch.no_grad():
            asked = [(CRITIC, inputs), (TEACHER, inputs)]
            asked += [(TEACHER, self._student.with_prompt(inputs, _NEGATIVE, self._negative))] if scale != 1 else []
            found = [self.models[role].predict(each, noisy, sigma) for role, each in asked]
            fake, *taught = (noisy["vision"] - inputs.per_token(sigma) * each.velocity["vision"] for each in found)
            real = taught[-1].lerp(taught[0], scale)
            by_block = (len(inputs.shapes) * inputs.shapes[0][1] // self._student.causal.frames_per_block, -1)
            distance = ((made - real).abs() * mask).reshape(by_block).sum(1) / mask.reshape(by_block).sum(1)
            gradient = ((fake - real).reshape(by_block) / distance[:, None]).view_as(made)
            # A block that is given whole has no distance. Any other NaN is kept, so that the step is skipped.
            gradient = gradient.where(mask, 0)
        errors = ((made - (made.detach() - gradient)).square() / 2).reshape(len(sigma), -1)
        losses = errors.sum(1) / mask.reshape(len(sigma), -1).sum(1).clamp(min=1)
        return {"sample_losses": losses, "sigma": sigma, "work": sum((each.work for each in found), Work())}
