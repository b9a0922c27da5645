"""Lay pictures out as one."""

import numpy as np

from halation.errors import HalationError
from halation.media.pixels import check_rgb


def image_grid(images: np.ndarray, padding: int = 2) -> np.ndarray:
    """Join uint8 [rows, cols, H, W, 3] into one picture, with `padding` black pixels between cells and around them."""
    check_rgb(images, "rows", "cols", "H", "W")
    if padding < 0:
        raise HalationError(f"padding must be 0 or more, got {padding}")
    cells = np.pad(images, [(0, 0), (0, 0), (padding, 0), (padding, 0), (0, 0)])
    rows, cols, height, width, _ = cells.shape
    grid = cells.swapaxes(1, 2).reshape(rows * height, cols * width, 3)
    return np.pad(grid, [(0, padding), (0, padding), (0, 0)])
