"""The measurements, as JSON and in words."""

import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from halation import files
from halation.devices import default_device
from halation.errors import HalationError
from halation.evaluate import sets
from halation.evaluate.features import Dinov2
from halation.evaluate.frechet import LEAST_ROWS, frechet_distance
from halation.evaluate.motion import LEAST_FRAMES, motion_features
from halation.evaluate.sets import FRAMES_PER_CLIP, Real, Sampling
from halation.evaluate.subject import Subject
from halation.models.denoiser import Denoiser
from halation.run.out_of_memory import explaining_out_of_memory

FORMAT_VERSION = 1

_NUM_STEPS = 50

log = logging.getLogger(__name__)


@explaining_out_of_memory("Evaluate on a device with more memory.")
def evaluate(
    subject: Subject, num: int, sampling: Sampling, features: str | None, motion: bool = False
) -> dict[str, Any]:
    """The results are also kept as the run's `eval.json`. Without `features` or `motion`, nothing is generated."""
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
    }
    try:
        files.write_text(subject.saved.path / "eval.json", json.dumps(results, indent=1) + "\n")
    except HalationError as error:  # Someone else's run can be measured too.
        log.warning("The results are not kept: %s", error)
    return results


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


def describe(results: dict[str, Any]) -> str:
    lines = ["Step {step}, with the " + ("averaged" if results["ema"] else "live") + " weights"]
    if results["held_out_loss"] is None:
        lines.append("Held-out loss: none, as the run held out no sample that can be read (see data.held_out)")
    else:
        lines.append("Held-out loss: {held_out_loss:.4f} (samples: {held_out_samples})")
    lines.append("Tokenizer PSNR: {tokenizer_psnr_db:.1f} dB (samples: {tokenizer_psnr_samples})")
    if results["features"] is None:
        lines.append("Fréchet distance on DINOv2 features: not measured")
    elif results["frechet_dinov2"] is None:
        lines.append(f"Fréchet distance on DINOv2 features: none, as it needs {2 * LEAST_ROWS} real samples or more")
    else:
        lines += [
            "Fréchet distance on DINOv2 features ({features}), with {samples} samples in each set:",
            "  generated against real: {frechet_dinov2:.1f} (guidance {cfg_scale:g}, {num_steps} steps, seed {seed})",
            "  real against real:      {frechet_dinov2_floor:.1f} (the floor at this count)",
        ]
        if results["frames_per_clip"] > 1:
            lines.append("  Each clip gives {frames_per_clip} frames spread through it, so this sees no motion.")
    if results.get("frechet_motion") is not None:
        lines += [
            "Fréchet distance on the motion of the clips among {samples} samples in each set:",
            "  generated against real: {frechet_motion:.3f} (guidance {cfg_scale:g}, {num_steps} steps, seed {seed})",
            "  real against real:      {frechet_motion_floor:.3f} (the floor at this count)",
        ]
    return "\n".join(lines).format_map(results)
