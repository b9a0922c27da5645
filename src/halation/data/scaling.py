"""Turn a robot's values into features of unit scale that never wrap, and back."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_LEAST_SPREAD = 1e-6
_TURN = 2 * math.pi

Angles = Sequence[float | None]  # for each value that is an angle in radians, the lowest that it is recorded as


@dataclass(frozen=True)
class Scaling:
    """The features are the values, with a sine in the place of each angle, and then the angles' cosines."""

    angles: list[float | None]
    mean: list[float]  # of each feature
    std: list[float]  # 0 for a constant, which is encoded as 0 and decoded as its mean

    @classmethod
    def fit(cls, angles: Angles, parts: Callable[[], Iterable[np.ndarray]]) -> "Scaling":
        """`parts` yields [N, values] a piece at a time, and is called twice."""
        sums = [(len(part), _features(part, angles).sum(0, np.float64)) for part in parts()]
        count = sum(rows for rows, _ in sums)
        mean = np.sum([each for _, each in sums], axis=0) / count
        std = np.sqrt(np.sum([np.square(_features(part, angles) - mean).sum(0) for part in parts()], axis=0) / count)
        return cls(list(angles), mean.tolist(), (std * varies(mean, std)).tolist())

    def encode(self, values: np.ndarray) -> np.ndarray:
        mean, std = np.array([self.mean, self.std], np.float32)
        return (_features(values, self.angles) - mean) / np.where(std == 0, np.float32(np.inf), std)

    def decode(self, features: np.ndarray) -> np.ndarray:
        mean, std = np.array([self.mean, self.std], np.float32)
        values, cosines = np.hsplit(features * std + mean, [len(self.angles)])
        places = _places(self.angles)
        values[:, places] = np.arctan2(values[:, places], cosines)
        return wrapped(values, self.angles)


def varies(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """A spread that is no more than rounding marks a constant."""
    return std >= _LEAST_SPREAD * np.maximum(abs(mean), 1)


def wrapped(values: np.ndarray, angles: Angles) -> np.ndarray:
    """Bring each angle into the turn that it is recorded in."""
    places, values = _places(angles), values.copy()
    lowest = np.array([angles[place] for place in places])
    values[..., places] = (values[..., places] - lowest) % _TURN + lowest
    return values


def difference(values: np.ndarray, origin: np.ndarray, angles: Angles) -> np.ndarray:
    """Angles differ the short way round."""
    return wrapped(values - origin, [None if lowest is None else -math.pi for lowest in angles])


def find_angles(episodes: Sequence[np.ndarray], stated: Sequence[bool] | None) -> list[float | None]:
    """Unless `stated`, an angle keeps within one turn, and leaps from end to end of it more often than half way."""
    low, high = np.min([x.min(0) for x in episodes], axis=0), np.max([x.max(0) for x in episodes], axis=0)
    lowest = np.where((low > -1e-3) & (high > math.pi + 1e-3), 0, -math.pi)
    if stated is None:
        leaps, others = np.zeros((2, len(low)), int)
        for turns in (abs(np.diff(episode, axis=0)) / _TURN for episode in episodes):
            leaps, others = leaps + (turns > 0.9).sum(0), others + ((turns > 0.25) & (turns < 0.75)).sum(0)
        stated = ((low > lowest - 1e-3) & (high < lowest + _TURN + 1e-3) & (leaps > others)).tolist()
    return [each if is_angle else None for each, is_angle in zip(lowest.tolist(), stated, strict=True)]


def _places(angles: Angles) -> list[int]:
    return [place for place, lowest in enumerate(angles) if lowest is not None]


def _features(values: np.ndarray, angles: Angles) -> np.ndarray:
    if not (places := _places(angles)):
        return values
    features = np.hstack([values, np.cos(values[:, places])])
    features[:, places] = np.sin(values[:, places])
    return features
