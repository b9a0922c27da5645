"""Find cut-off files from the lengths that their containers state, without decoding.

FFmpeg and Pillow take the end of such a file for the end of the clip.
"""

import os
from typing import BinaryIO

from halation.errors import HalationError

CUT_OFF = "the file is cut off; copy or download it again"
TS_PACKET_BYTES = 188


def check_complete(file: BinaryIO, head: bytes, size: int) -> None:
    """Refuse an MP4, QuickTime, Matroska, AVI, WebP, GIF or MPEG-TS file of `size` bytes that should be longer."""
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        complete = _boxes_fit(file, size)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        complete = _segment_fits(file, size)
    elif head.startswith(b"RIFF"):
        stated = int.from_bytes(head[4:8], "little")
        complete = stated == 0xFFFFFFFF or stated + 8 <= size  # All ones: written to a pipe, length unknown.
    elif head.startswith(b"GIF8"):
        complete = _reaches_gif_trailer(file)
    elif head[: 4 * TS_PACKET_BYTES : TS_PACKET_BYTES] == b"GGGG":  # Each packet starts with this byte.
        complete = size % TS_PACKET_BYTES == 0
    else:
        return
    if not complete:
        raise HalationError(CUT_OFF)


def _boxes_fit(file: BinaryIO, size: int) -> bool:
    position = 0
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        if length == 1:  # A 64-bit length follows the type.
            length = int.from_bytes(header[8:])
        if length < 8:  # Zero means "to the end of the file".
            break
        position += length
        if position > size:
            # Some cameras append data of their own that is no box.
            return header[4:8] not in (b"mdat", b"moov", b"moof")
    return True


def _segment_fits(file: BinaryIO, size: int) -> bool:
    file.seek(0)
    for _ in ("EBML header", "Segment"):
        file.seek(4, os.SEEK_CUR)  # The element's id.
        first = file.read(1)
        if not first:
            return False
        width = min(9 - first[0].bit_length(), 8)  # Leading zero bits count the further bytes of the length.
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(first + file.read(width - 1)) & unknown
        if length == unknown:  # A live recording.
            return True
        if file.tell() + length > size:
            return False
        file.seek(length, os.SEEK_CUR)
    return True


def _reaches_gif_trailer(file: BinaryIO) -> bool:
    def skip_palette() -> None:
        flags = int.from_bytes(file.read(1))
        if flags & 0x80:
            file.seek(3 * (2 << (flags & 7)), os.SEEK_CUR)

    file.seek(10)
    skip_palette()
    file.seek(2, os.SEEK_CUR)  # Background index and aspect ratio.
    while (introducer := file.read(1)) not in (b"", b";"):
        if introducer == b",":
            file.seek(8, os.SEEK_CUR)  # The frame's position and size.
            skip_palette()
        elif introducer != b"!":
            continue  # Decoders pass over stray bytes between blocks.
        file.seek(1, os.SEEK_CUR)  # A frame's code size, or an extension's label.
        while length := int.from_bytes(file.read(1)):
            file.seek(length, os.SEEK_CUR)
    return introducer == b";"
