"""The three sets that a distance needs: real samples for reference, other real samples, and generated ones."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from halation.data.dataset import Dataset
from halation.data.order import derive_seed
from halation.data.pixels import to_frames, to_pixels
from halation.data.samples import Sample, View
from halation.data.shots import from_time
from halation.errors import HalationError, check_sampler
from halation.models import ClassConditionedModel, Denoiser, TextConditionedModel
from halation.terminal import progress
from halation.tokenizer import WanTokenizer

FRAMES_PER_CLIP = 4

_ORDER, _VIEWS, _NOISE = range(3)  # independent streams
_TASKS = ("text_to_video", "image_to_video", "first_last_frame_to_video")  # by the number of frames that are given

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    cfg_scale: float | None  # For this and the next, None is the model's own.
    num_steps: int | None
    seed: int

    def __post_init__(self) -> None:
        check_sampler(self.num_steps, self.cfg_scale, self.seed)


class Real(NamedTuple):
    sample: Sample
    view: View
    label: int


def draw_real(dataset: Dataset, count: int, seed: int) -> list[Real]:
    """Return up to `count` different samples, each of which has been read once without fault."""
    drawn: list[Real] = []
    with progress("Choosing real samples", min(count, len(dataset))) as advance:
        for index in np.random.default_rng([_ORDER, seed]).permutation(len(dataset)).tolist():
            sample = dataset.samples[index]
            view = sample.view(derive_seed(_VIEWS, seed, index))
            try:
                sample.check_usable()
                sample.read(view)
            except HalationError as error:
                log.warning("Leaving out a sample: %s", error)
                continue
            drawn.append(Real(sample, view, int(dataset.labels[index])))
            advance()
            if len(drawn) == count:
                break
    if not drawn:
        raise HalationError(f"no sample in {dataset.path} can be read any more; restore the files")
    return drawn


def tokenizer_psnr(tokenizer: WanTokenizer, reals: Sequence[Real]) -> float:
    """Return the PSNR in dB of the mean of the samples' squared errors."""
    errors = []
    with torch.no_grad(), progress("Tokenizer PSNR", len(reals)) as advance:
        for sample, view, _ in reals:
            pixels = to_pixels(torch.from_numpy(sample.read(view)).to(tokenizer.device))[None]
            restored = _finite(tokenizer.decode(tokenizer.encode(pixels)), f"the tokenizer's copy of {sample.name}")
            errors.append(float((restored.float() - pixels).square().mean()))
            advance()
    return 10 * math.log10(4 / np.mean(errors))  # Pixels span 2.


def real_clips(reals: Sequence[Real]) -> Iterator[np.ndarray]:
    with progress("Real samples", len(reals)) as advance:
        for sample, view, _ in reals:
            yield sample.read(view)
            advance()


def generated_clips(model: Denoiser, like: Sequence[Real], sampling: Sampling) -> Iterator[np.ndarray]:
    """Yield a sample for each real one, with its class, or with its caption, size, length and rate.

    A model that needs end frames is given those of the real sample.
    """
    seeds = [derive_seed(_NOISE, sampling.seed, place) for place in range(len(like))]
    if isinstance(model, ClassConditionedModel):
        assert sampling.num_steps is not None and sampling.cfg_scale is not None
        clips = model.generate_each([real.label for real in like], sampling.num_steps, sampling.cfg_scale, seeds)
    else:
        clips = _from_captions(cast(TextConditionedModel, model), like, seeds, sampling)
    with progress("Generated samples", len(like)) as advance:
        for clip in clips:
            yield to_frames(_finite(clip, "a generated sample"))
            advance()


def _from_captions(
    model: TextConditionedModel, like: Sequence[Real], seeds: list[int], sampling: Sampling
) -> Iterator[Tensor]:
    for (sample, view, _), seed in zip(like, seeds, strict=True):
        ends = sample.ends(model.end_frames)
        made = model.generate(
            _TASKS[len(ends)] if sample.frames > 1 else "text_to_image",
            from_time(view.caption, sample.start_s(view)) if model.config.data_needs().shots else view.caption,
            pixels=to_pixels(torch.from_numpy(sample.read(view, ends))) if ends else None,
            size=sample.size,
            frames=sample.frames,
            fps=sample.fps or None,
            num_steps=sampling.num_steps,
            cfg_scale=sampling.cfg_scale,
            seed=seed,
        )
        yield cast(Tensor, made.pixels)


def spread_frames(clips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for clip in clips:
        yield from clip[np.unique(np.linspace(0, len(clip) - 1, FRAMES_PER_CLIP).round().astype(int))]


def _finite(pixels: Tensor, name: str) -> Tensor:
    """Refuse NaN, which would look black once the pixels are bytes."""
    if not pixels.isfinite().all():
        raise HalationError(f"{name} has non-finite pixels; check the tokenizer and the run's losses, and --cfg-scale")
    return pixels
