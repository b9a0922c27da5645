"""Read and write pictures and video as uint8 RGB arrays, and sound as float32."""

from halation.media.access import Source, open_source
from halation.media.clip import read_at, read_clip
from halation.media.frames import by_number, parts_of
from halation.media.opening import check_readable, probe
from halation.media.pixels import resize_and_crop
from halation.media.sound import read_sound
from halation.media.timing import Probe
from halation.media.writing import image_grid, stream_mp4, write_mp4, write_png

__all__ = [
    "Probe",
    "Source",
    "by_number",
    "check_readable",
    "image_grid",
    "open_source",
    "parts_of",
    "probe",
    "read_at",
    "read_clip",
    "read_sound",
    "resize_and_crop",
    "stream_mp4",
    "write_mp4",
    "write_png",
]
