"""The measurements, as JSON."""

import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from halation import files
from halation.data.robot import common_instruction
from halation.devices import default_device
from halation.errors import HalationError
from halation.evaluate import sets
from halation.evaluate.actions import action_errors
from halation.evaluate.features import Dinov2
from halation.evaluate.frechet import LEAST_ROWS, frechet_distance
from halation.evaluate.motion import LEAST_FRAMES, motion_features
from halation.evaluate.rollouts import Trial, success_rate
from halation.evaluate.sets import FRAMES_PER_CLIP, Real, Sampling
from halation.evaluate.subject import Subject
from halation.models.acting import ActingModel
from halation.models.denoiser import Denoiser
from halation.run.out_of_memory import explaining_out_of_memory
from halation.run.policy import NUM_STEPS, Policy
from halation.run.saved import Saved

FORMAT_VERSION = 1

_NUM_STEPS = 50

log = logging.getLogger(__name__)


@explaining_out_of_memory("Evaluate on a device with more memory.")
def evaluate(
    subject: Subject,
    num: int,
    sampling: Sampling,
    features: str | None,
    motion: bool = False,
    trial: Trial | None = None,
) -> dict[str, Any]:
    """The results are also kept as the run's `eval.json`. Without `features` or `motion`, no picture is generated."""
    if not subject.config.model.data_needs().future:
        _refuse_guidance(sampling)
        if subject.reals is not subject.dataset:
            raise HalationError("this run makes no video to compare with other data; leave out --reference")
        features, motion, sampling = None, False, Sampling(1, sampling.num_steps or NUM_STEPS, sampling.seed)
    has_video = bool((subject.reals.columns["frames"] > 1).any())
    if motion and not features and not has_video:
        raise HalationError("the data has no video, so --no-dinov2 leaves no distance to measure; use --no-frechet")
    generates = bool(features or motion)
    dinov2 = None if features is None else _open_features(features)
    reals = sets.draw_real(subject.reals, 2 * num if generates else num, sampling.seed)
    count = len(reals) // 2 if generates else 0
    if generates and count < num:
        log.warning("The data has %d readable samples, so each set has %d, not %d.", len(reals), count, num)
    model = subject.load_model(imitated=reals[count : 2 * count])
    acting = _acting(subject, model, num, sampling, trial)
    sampling, recorded = _with_defaults(sampling, model, subject.saved.cfg_scale)
    loss, held_out = subject.held_out_loss(model)
    results = {
        "format_version": FORMAT_VERSION,
        "step": subject.saved.step,
        "ema": subject.is_averaged,
        "held_out_loss": loss,
        "held_out_samples": held_out,
        "tokenizer_psnr_db": sets.tokenizer_psnr(model.tokenizer, reals[:num]),
        "tokenizer_psnr_samples": len(reals[:num]),
        **_distances(model, dinov2, reals[:count], reals[count : 2 * count], sampling),
        "samples": count,
        "frames_per_clip": FRAMES_PER_CLIP if any(real.sample.frames > 1 for real in reals) else 1,
        "features": features,
        **recorded,
        **acting,
    }
    try:
        files.write_text(subject.saved.path / "eval.json", json.dumps(results, indent=1) + "\n")
    except HalationError as error:  # Someone else's run can be measured too.
        log.warning("The results are not kept: %s", error)
    return results


@explaining_out_of_memory("Evaluate on a device with more memory.")
def evaluate_export(saved: Saved, ema: bool, sampling: Sampling, trial: Trial) -> dict[str, Any]:
    """An export does not know its data, so only its episodes are measured. Nothing is written into it."""
    _refuse_guidance(sampling)
    policy = _policy(saved.load(ema), saved, sampling, trial)
    results = {"format_version": FORMAT_VERSION, "step": saved.step, "ema": saved.has_average}
    return results | {"policy_steps": policy.num_steps} | success_rate(policy, trial, sampling.seed, None)


def _refuse_guidance(sampling: Sampling) -> None:
    if sampling.cfg_scale is not None:
        raise HalationError("a policy acts without guidance, and no video is generated here; leave out --cfg-scale")


def _policy(model: Denoiser, saved: Saved, sampling: Sampling, trial: Trial | None) -> Policy:
    actions_per_chunk = trial.actions_per_chunk if trial else None
    return Policy(model, saved, sampling.num_steps or NUM_STEPS, actions_per_chunk, sampling.seed)


def _acting(subject: Subject, model: Denoiser, num: int, sampling: Sampling, trial: Trial | None) -> dict[str, Any]:
    if not (trial or (isinstance(model, ActingModel) and model.is_policy)):
        return {}
    policy = _policy(model, subject.saved, sampling, trial)
    if trial and not policy.facts.robot and (schema := subject.dataset.robot):  # The data knows what the run does not.
        instruction = common_instruction(sample for sample in subject.dataset.samples if sample.action_steps)
        policy.robot = replace(policy.robot, cameras=[(schema.cameras[0], None)], instruction=instruction)
    played = success_rate(policy, trial, sampling.seed, subject.saved.path / "episodes") if trial else {}
    return {"policy_steps": policy.num_steps} | action_errors(subject, policy, num) | played


def _with_defaults(sampling: Sampling, model: Denoiser, cfg_scale: float) -> tuple[Sampling, dict[str, Any]]:
    """Return what to sample with, and what to record. A recipe fills in its own, as it has a scale for each expert."""
    recipe = model.recipe
    defaults = Sampling(*((recipe.cfg_scale, recipe.num_steps) if recipe else (cfg_scale, _NUM_STEPS)), sampling.seed)
    filled = replace(defaults, **{name: value for name, value in asdict(sampling).items() if value is not None})
    return sampling if recipe else filled, asdict(filled)


def _open_features(source: str) -> Dinov2:
    try:
        return Dinov2(source, default_device())
    except HalationError as error:
        raise HalationError(
            f"{error}\nTo go without it, add --no-frechet, or --no-dinov2 to compare the motion of video alone."
        ) from error


def _distances(
    model: Denoiser, dinov2: Dinov2 | None, reference: Sequence[Real], others: Sequence[Real], sampling: Sampling
) -> dict[str, float | None]:
    """The model imitates `others`. Given the reference's own classes or captions, it could get below the floor."""
    found = dict.fromkeys(f"frechet_{name}{end}" for name in ("dinov2", "motion") for end in ("", "_floor"))
    if len(reference) < LEAST_ROWS:
        return found
    clips = sets.real_clips(reference), sets.real_clips(others), sets.generated_clips(model, others, sampling)
    target, floor, made = (_features(each, dinov2) for each in clips)
    for name in (name for name in target if min(len(each[name]) for each in (target, floor, made)) >= LEAST_ROWS):
        found[f"frechet_{name}"] = frechet_distance(made[name], target[name])
        found[f"frechet_{name}_floor"] = frechet_distance(floor[name], target[name])
    return found


def _features(clips: Iterable[np.ndarray], dinov2: Dinov2 | None) -> dict[str, np.ndarray]:
    """Each clip is made or read once, for both kinds, and none is kept."""
    motions = []

    def frames() -> Iterator[np.ndarray]:
        for clip in clips:
            motions.extend([motion_features(clip)] if len(clip) >= LEAST_FRAMES else [])
            yield from sets.spread_frames([clip])

    found = {"dinov2": dinov2(frames())} if dinov2 else {}
    deque(() if dinov2 else frames(), maxlen=0)
    return found | {"motion": np.array(motions)}
