"""Gather the facts that a model is built on, before any sample is read."""

from collections.abc import Sequence

import numpy as np

from halation.data.batch import DataFacts
from halation.data.dataset import Dataset
from halation.data.episodes import ChunkSample
from halation.data.records import Episode
from halation.data.robot import gather_robot
from halation.data.scaling import moments
from halation.geometry import Size

_LEAST_SPREAD = 1e-6  # An action column that varies less is taken for a constant, and is not scaled.


def gather_facts(dataset: Dataset, training: Sequence[int] | np.ndarray) -> DataFacts:
    indices = np.sort(training)
    rows = dataset.columns[indices]
    typical = rows[rows["frames"] > 1] if (rows["frames"] > 1).any() else rows
    # An index holds no episodes, and parsing all its samples would be slow.
    samples = [] if dataset.watch else [dataset.found[index] for index in indices]
    episodes = [sample.record.part for sample in samples if isinstance(sample.record.part, Episode)]
    chunked = [sample for sample in samples if isinstance(sample, ChunkSample)]
    robot = None
    if dataset.robot and chunked:
        prefix = dataset.sources[chunked[0].origin].reading.caption_prefix or ""
        robot = gather_robot(dataset.robot, dataset.action_names, chunked, prefix)
    mean, std = moments(lambda: (episode.actions for episode in episodes)) if episodes else (np.empty(0), np.empty(0))
    return DataFacts(
        size=Size(*divmod(_commonest(typical["width"].astype(np.int64) << 32 | typical["height"]).item(), 1 << 32)),
        frames=_commonest(typical["frames"]).item(),
        fps=_commonest(typical["fps"]).item(),
        class_names=dataset.class_names,
        has_sound=bool(rows["has_sound"].any()),
        action_fps=episodes[0].fps if episodes else 0.0,
        action_names=dataset.action_names,
        action_mean=mean.tolist(),
        action_std=np.where(std < _LEAST_SPREAD, 1, std).tolist(),
        robot=robot,
    )


def _commonest(values: np.ndarray) -> np.ndarray:
    """Among equals, the first to occur wins."""
    _, firsts, counts = np.unique(values, return_index=True, return_counts=True)
    return values[firsts[counts == counts.max()].min()]
