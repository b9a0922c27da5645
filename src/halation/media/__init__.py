"""Read and write pictures and video as uint8 RGB arrays."""

from halation.media.clip import check_readable, read_clip
from halation.media.grid import image_grid
from halation.media.pixels import MAX_PIXELS
from halation.media.png import write_png
from halation.media.resize import resize_and_crop

__all__ = ["MAX_PIXELS", "check_readable", "image_grid", "read_clip", "resize_and_crop", "write_png"]
