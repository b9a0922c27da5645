"""Write a picture so that no reader sees half of it."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from halation.files import atomic
from halation.media.pixels import check_rgb


def write_png(path: str | os.PathLike[str], image: np.ndarray) -> None:
    """Write uint8 [H, W, 3] atomically, creating the parent folders."""
    check_rgb(image, "H", "W")
    with atomic(Path(path)) as scratch:
        Image.fromarray(image).save(scratch, format="PNG")
