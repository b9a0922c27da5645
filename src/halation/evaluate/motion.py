"""Statistics of how a clip moves. They need no weights, and their units do not depend on the data."""

import numpy as np

from halation.media import resize_and_crop

LEAST_FRAMES = 3  # for a change of the flow

_SIDE, _SCALES = 64, 4  # The flow is found where it is at most about a pixel, so each scale halves the side.
_CELLS = 2  # on a side, each with a flow of its own
_QUIET = 1 / 255  # A change below one grey level is noise.


def motion_features(clip: np.ndarray) -> np.ndarray:
    """Return 32 numbers for uint8 [T,H,W,3]. Each frame is cut to its central square."""
    grey, features = np.stack([resize_and_crop(frame, (_SIDE, _SIDE)).mean(2) / 255 for frame in clip]), []
    for _ in range(_SCALES):
        features += _at_one_scale(grey)
        grey = _pooled(grey, grey.shape[1] // 2)
    return np.array(features)


def _at_one_scale(grey: np.ndarray) -> list[float]:
    """The sizes of the edges, the changes, their changes and what no flow explains; then the flow and its change."""
    change = np.diff(grey, axis=0)
    slopes = np.stack(np.gradient((grey[1:] + grey[:-1]) / 2, axis=(1, 2)), axis=-1)  # [T-1, side, side, 2]
    flow = _flow(slopes, change)
    cell = grey.shape[1] // _CELLS
    unexplained = change + (slopes * flow.repeat(cell, 1).repeat(cell, 2)).sum(-1)
    sizes = [np.log(_QUIET + _size(each)) for each in (slopes, change, np.diff(change, axis=0), unexplained)]
    return [*sizes, *np.arcsinh([*flow.mean((0, 1, 2)), _size(flow), _size(np.diff(flow, axis=0))])]


def _flow(slopes: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return Lucas and Kanade's least-squares flow in pixels a frame, [T-1, cells, cells, 2]."""
    tensor = _pooled(slopes[..., None] * slopes[..., None, :], _CELLS) + _QUIET**2 * np.eye(2)
    return -np.linalg.solve(tensor, _pooled(slopes * change[..., None], _CELLS)[..., None])[..., 0]


def _pooled(x: np.ndarray, side: int) -> np.ndarray:
    factor = x.shape[1] // side
    return x.reshape(len(x), side, factor, side, factor, *x.shape[3:]).mean((2, 4))


def _size(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x).mean()))
