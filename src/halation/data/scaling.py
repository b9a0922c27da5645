"""Turn a robot's values into features of unit scale that never wrap, and back."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from halation.errors import HalationError

_LEAST_SPREAD = 1e-6
_TURN = 2 * math.pi
_WIDEST_GAP, _ROUNDING = 0.2, 1e-3  # radians

Angles = Sequence[float | None]  # for each value that is an angle in radians, the lowest that it is recorded as


@dataclass(frozen=True)
class Scaling:
    """The features are the values, with a sine in the place of each angle, and then the angles' cosines."""

    angles: list[float | None]
    mean: list[float]  # of each feature
    std: list[float]  # 0 for a constant, which is encoded as 0 and decoded as its mean

    @classmethod
    def fit(cls, angles: Angles, parts: Callable[[], Iterable[np.ndarray]]) -> "Scaling":
        mean, std = moments(lambda: (_features(part, angles) for part in parts()))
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


def moments(parts: Callable[[], Iterable[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation. `parts` yields [N, columns] a piece at a time, and is called twice."""
    counts, sums = zip(*((len(part), part.sum(0, np.float64)) for part in parts()), strict=True)
    mean = np.sum(sums, axis=0) / sum(counts)
    return mean, np.sqrt(np.sum([np.square(part - mean).sum(0) for part in parts()], axis=0) / sum(counts))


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


def find_angles(episodes: Sequence[np.ndarray]) -> list[bool]:
    """An angle spans nearly one turn, and leaps from end to end of it more often than half way."""
    (low, high), (leaps, others) = _bounds(episodes), np.zeros((2, episodes[0].shape[1]), int)
    for turns in (abs(np.diff(episode, axis=0)) / _TURN for episode in episodes):
        leaps, others = leaps + (turns > 0.9).sum(0), others + ((turns > 0.25) & (turns < 0.75)).sum(0)
    return ((high - low > _TURN - _WIDEST_GAP) & (high - low < _TURN + _ROUNDING) & (leaps > others)).tolist()


def turns_of(episodes: Sequence[np.ndarray], names: Sequence[str], is_angle: Sequence[bool]) -> list[float | None]:
    """Return the lowest value of the turn that holds each angle: minus pi or 0 if that fits."""

    def turn(name: str, low: float, high: float) -> float:
        if high - low > _TURN + _ROUNDING:
            raise HalationError(
                f"{name} is taken for an angle, but runs from {low:.4g} to {high:.4g}, which is more than one turn in "
                "radians; list in data.robot.angles only the values that wrap, and count no other from one"
            )
        candidates = (-math.pi, 0.0, (low + high) / 2 - math.pi)
        return next(x for x in candidates if x - _ROUNDING <= low and high <= x + _TURN + _ROUNDING)

    values = zip(names, *(each.tolist() for each in _bounds(episodes)), strict=True)
    return [turn(*value) if wraps else None for value, wraps in zip(values, is_angle, strict=True)]


def _bounds(episodes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.min([x.min(0) for x in episodes], axis=0), np.max([x.max(0) for x in episodes], axis=0)


def _places(angles: Angles) -> list[int]:
    return [place for place, lowest in enumerate(angles) if lowest is not None]


def _features(values: np.ndarray, angles: Angles) -> np.ndarray:
    if not (places := _places(angles)):
        return values
    features = np.hstack([values, np.cos(values[:, places])])
    features[:, places] = np.sin(values[:, places])
    return features
