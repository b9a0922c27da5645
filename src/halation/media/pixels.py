"""What every frame must be: uint8 RGB, opaque, of standard dynamic range and of bounded size."""

import numpy as np
from PIL import Image

from halation.errors import HalationError

MAX_PIXELS = 8192 * 8192
TOO_LARGE = f"exceeds the limit of {MAX_PIXELS:,} pixels a frame; scale it down"
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # Code points of ITU-T H.273, shared by FFmpeg, AVIF and PNG.


def check_area(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise HalationError(f"{width}x{height} {TOO_LARGE}")


def check_transfer(transfer: int) -> None:
    if transfer in HDR_TRANSFERS:
        raise HalationError(f"HDR ({HDR_TRANSFERS[transfer]}) would look washed out; tone-map it to SDR first")


def check_rgb(array: np.ndarray, *axes: str) -> None:
    """Require a non-empty uint8 array of shape [*axes, 3]."""
    if array.dtype != np.uint8 or array.ndim != len(axes) + 1 or array.shape[-1] != 3 or array.size == 0:
        raise HalationError(f"expected non-empty uint8 [{', '.join(axes)}, 3], got {array.dtype} {list(array.shape)}")


def on_white(rgba: Image.Image) -> Image.Image:
    canvas = Image.new("RGB", rgba.size, "white")
    canvas.paste(rgba, mask=rgba)
    return canvas
