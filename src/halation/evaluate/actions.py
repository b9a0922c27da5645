"""A policy's action error on held-out episodes, beside that of the mean action and of the last one."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from halation.data.records import Episode
from halation.data.samples import Sample, View
from halation.data.scaling import difference, find_angles, turns_of, varies
from halation.errors import HalationError
from halation.evaluate.subject import Subject
from halation.run.policy import Policy
from halation.terminal import progress

KEYS = ("action_error", "action_error_of_mean", "action_error_of_last")

log = logging.getLogger(__name__)


def action_errors(subject: Subject, policy: Policy, most: int) -> dict[str, Any]:
    """Each is the mean absolute error over up to `most` chunks, in standard deviations of each value that varies.

    An episode's first chunk has no last action, and is left out for all three.
    """
    samples = subject.dataset.samples
    trained = [_episode(x).actions for x in map(samples.__getitem__, subject.order.training) if x.action_steps]
    angles = policy.robot.action_angles
    if not policy.facts.robot:
        angles = turns_of(trained, policy.facts.action_names, find_angles(trained))
    taken = np.concatenate(trained).astype(np.float64)
    mean = np.where([each is None for each in angles], taken.mean(0), np.angle(np.exp(1j * taken).mean(0)))
    spread = np.sqrt(np.square(difference(taken, mean, angles)).mean(0))
    kept = varies(mean, spread)

    errors, windows = [], _spread_windows([samples[index] for index, _ in sorted(subject.order.held_out)], most)
    with progress("Action error", len(windows)) as advance:
        for sample, view in windows if kept.any() else ():
            try:
                pictures = sample.read(view, range(policy.robot.history))
            except HalationError as error:
                log.warning("Leaving out a sample: %s", error)
                continue
            truth = cast(np.ndarray, sample.read_actions(view))[: policy.robot.chunk]
            chunk = policy.act(view.caption, pictures, sample.read_state(view))[: len(truth)]
            guesses = (chunk, mean, _episode(sample).actions[sample.step_of(view) - 1])
            errors.append([(abs(difference(truth, x, angles))[:, kept] / spread[kept]).mean() for x in guesses])
            advance()
    found = np.mean(errors, axis=0).tolist() if errors else [None] * len(KEYS)
    return dict(zip(KEYS, found, strict=True)) | {"action_chunks": len(errors)}


def _episode(sample: Sample) -> Episode:
    return cast(Episode, sample.record.part)


def _spread_windows(samples: Sequence[Sample], most: int) -> list[tuple[Sample, View]]:
    usable = [sample for sample in samples if sample.action_steps and not sample.fault]
    windows = [(sample, window) for sample in usable for window in range(1, len(sample.starts))]
    chosen = np.linspace(0, len(windows) - 1, min(most, len(windows))).round().astype(int)
    return [(x, x.view(0)._replace(window=window, crop=View().crop)) for x, window in map(windows.__getitem__, chosen)]
