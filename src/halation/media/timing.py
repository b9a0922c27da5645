"""Pick frames by timestamp."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

# Matroska and FLV round timestamps to the millisecond, so a frame due at 62.5 ms is stored at 63 ms.
ROUNDING_S = 1e-3


class TimedFrame(NamedTuple):
    start_s: float
    duration_s: float
    render: Callable[[], np.ndarray]  # Deferred, so that a frame that is not picked is never converted.


def pick_frames(frames: Iterable[TimedFrame], fps: float | None) -> Iterator[TimedFrame]:
    """Yield the frame on screen at each multiple of 1 / fps from the first frame; every frame when `fps` is None."""
    if fps is None:
        yield from frames
        return
    frames = iter(frames)
    shown = next(frames, None)
    if shown is None:
        return
    yield shown
    origin_s, picked = shown.start_s, 1
    while shown is not None:
        following = next(frames, None)
        end_s = shown.start_s + shown.duration_s if following is None else following.start_s
        while origin_s + picked / fps < end_s - ROUNDING_S:
            yield shown
            picked += 1
        shown = following
