"""Fit a frame to a size without distorting it."""

import numpy as np
from PIL import Image

from halation.errors import HalationError
from halation.media.pixels import check_area, check_rgb


def resize_and_crop(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scale uint8 [H, W, 3] (antialiased bicubic) to cover `size` = (width, height), then crop the centre.

    A frame that already has that size is returned itself.
    """
    check_rgb(frame, "H", "W")
    width, height = size
    if width < 1 or height < 1:
        raise HalationError(f"size must be positive, got {width}x{height}")
    check_area(width, height)
    if frame.shape[:2] == (height, width):
        return frame
    scale = max(width / frame.shape[1], height / frame.shape[0])
    left, right = _kept_span(frame.shape[1], width, scale)
    top, bottom = _kept_span(frame.shape[0], height, scale)
    # Resampling only the kept box spares the work and memory for what the crop would drop.
    box = (left, top, right, bottom)
    return np.array(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC, box=box))


def _kept_span(source: int, target: int, scale: float) -> tuple[float, float]:
    """Where the crop starts and ends along one axis, in source pixels."""
    scaled = round(source * scale)
    start = (scaled - target) // 2
    return start * source / scaled, (start + target) * source / scaled
