"""Tell from a still picture's last bytes that decoding it would add nothing to its header.

A picture that fails here need not be damaged: some have data of their own after their end.
"""

import os
from typing import BinaryIO

from PIL import ExifTags, Image

# How the chunks begin from which Pillow takes an orientation.
PNG_ORIENTATIONS = (b"eXIf", b"tEXtexif")
PNG_ORIENTATION_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp")


def header_suffices(file: BinaryIO, image: Image.Image, name: str) -> bool:
    size = file.seek(0, os.SEEK_END)
    if name == "JPEG":
        file.seek(size - 2)
        return file.read() == b"\xff\xd9"
    if name == "PNG":
        return _png_ends_plainly(file)
    if name == "BMP":
        file.seek(2)
        return int.from_bytes(file.read(4), "little") == size
    if name == "TIFF":
        tags, base = image.getexif(), ExifTags.Base
        starts, lengths = tags.get(base.StripOffsets), tags.get(base.StripByteCounts)
        if isinstance(starts, tuple) and isinstance(lengths, tuple):
            starts, lengths = starts[-1], lengths[-1]
        return isinstance(starts, int) and isinstance(lengths, int) and starts + lengths <= size
    return name != "PPM"  # `check_complete` has seen to GIF, WebP and AVIF.


def _png_ends_plainly(file: BinaryIO) -> bool:
    """Whether the chunks lead to the closing one, with no orientation behind the pixels."""
    position, past_pixels = 8, False
    while True:
        file.seek(position)
        length, chunk = int.from_bytes(file.read(4)), file.read(32)
        if chunk.startswith(b"IEND"):
            return past_pixels
        if not chunk[:4].isalpha():
            return False
        if past_pixels and (chunk.startswith(PNG_ORIENTATIONS) or chunk[4:].startswith(PNG_ORIENTATION_KEYWORDS)):
            return False
        past_pixels |= chunk.startswith(b"IDAT")
        position += length + 12  # With the length, the type and the checksum.
