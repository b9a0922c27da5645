"""Write a picture so that no reader sees half of it."""

import os
import uuid
from pathlib import Path

import numpy as np
from PIL import Image

from halation.errors import HalationError
from halation.media.pixels import check_rgb


def write_png(path: str | os.PathLike[str], image: np.ndarray) -> None:
    """Write uint8 [H, W, 3] atomically, creating the parent folders."""
    check_rgb(image, "H", "W")
    path = Path(path)
    # Beside the target, as a rename is atomic only within one file system; hidden, so dataset scans pass over it.
    temporary = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            Image.fromarray(image).save(temporary, format="PNG")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise HalationError(f"cannot write {path}: {error.strerror or error}") from error
