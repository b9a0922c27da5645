"""Decode pictures and animated pictures with Pillow."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from halation.errors import HalationError
from halation.media.picture_ends import header_suffices
from halation.media.pixels import TOO_LARGE, check_area, check_transfer, on_white
from halation.media.timing import Survey, TimedFrame, Times

SIGNATURES = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    b"GIF8": "GIF",
    b"BM": "BMP",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "TIFF"),
    **dict.fromkeys((b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"), "PPM"),
}
BRANDS = {b"WEBP": "WEBP", b"avif": "AVIF", b"avis": "AVIF"}  # At byte 8.
HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
# Further frames of a JPEG or TIFF are thumbnails, depth maps or pages, not motion.
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
# What precedes the colour tags, and how far behind it the transfer function's code lies.
TRANSFER_TAGS = {"PNG": (b"\0\0\0\x04cICP", 1), "AVIF": (b"colrnclx", 3)}
ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's plugins share no exception class.
DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, RuntimeError, struct.error)


def picture_format(head: bytes) -> str | None:
    """Pillow's name for the format of a file that starts with `head`; None when it is no picture."""
    for signature, name in SIGNATURES.items():
        if head.startswith(signature):
            return name
    if head[8:12] in HEIF_BRANDS:
        # FFmpeg would open it and give a single tile of the picture.
        raise HalationError("HEIF pictures are not supported; convert it to JPEG or PNG")
    return BRANDS.get(head[8:12])


class Picture:
    """A picture or an animation whose header has been read. Serves one call of its methods."""

    def __init__(self, file: BinaryIO, image: Image.Image, name: str) -> None:
        self._file, self._image, self._name = file, image, name

    def frames(self, start_s: float = 0.0, times: Times | None = None) -> Iterator[TimedFrame]:
        """All frames, whatever is wanted of them: each frame of an animation is drawn over the last."""
        image = self._image
        with _refusing_damage(self._name):
            count = self._count()
            if count == 1:
                yield TimedFrame(0.0, 0.0, _upright_rgb(image).view)
                return
            start_ms = 0
            # An APNG may begin with a poster that is no part of the animation.
            for index in range(1 if image.info.get("default_image") else 0, count):
                image.seek(index)
                check_area(*image.size)  # A GIF's frame can enlarge the canvas.
                pixels = _upright_rgb(image)
                delay_ms = image.info.get("duration", 0)
                end_ms = start_ms + (delay_ms if delay_ms > 10 else 100)  # Browsers hold faster frames for 100 ms.
                yield TimedFrame(start_ms / 1000, end_ms / 1000, pixels.view)
                start_ms = end_ms

    def survey(self) -> Survey:
        """Decodes only an animation, and a picture whose header does not settle its orientation or that it is whole."""
        with _refusing_damage(self._name):
            if self._count() == 1 and header_suffices(self._file, self._image, self._name):
                # PNG's own method would decode the picture. Pillow has already turned a TIFF's size.
                turn = 1 if self._name == "TIFF" else Image.Image.getexif(self._image).get(ExifTags.Base.Orientation)
                width, height = self._image.size
                return Survey(height, width, [0.0], 0.0) if turn in (5, 6, 7, 8) else Survey(width, height, [0.0], 0.0)
        starts_s, shapes = [], set()
        for frame in self.frames():
            starts_s.append(frame.start_s)
            shapes.add(frame.render().shape)
        if len(shapes) > 1:
            raise HalationError("its frames differ in size")
        height, width, _ = shapes.pop()
        return Survey(width, height, starts_s, frame.end_s)

    def _count(self) -> int:
        return getattr(self._image, "n_frames", 1) if self._name in ANIMATED_FORMATS else 1


@contextmanager
def open_picture(file: BinaryIO, head: bytes, name: str) -> Iterator[Picture]:
    """Check the header."""
    if name in TRANSFER_TAGS:
        marker, offset = TRANSFER_TAGS[name]
        check_transfer(int.from_bytes(head.partition(marker)[2][offset : offset + 1]))
    with _refusing_damage(name):
        image = Image.open(file, formats=[name])
    with image:
        check_area(*image.size)
        # Pillow widens 16-bit PGM to its 32-bit mode.
        if image.mode == "F" or (image.mode == "I" and name != "PPM"):
            raise HalationError("signed, 32-bit and floating-point samples have no set white; save it in 8 or 16 bits")
        yield Picture(file, image, name)


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except HalationError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise HalationError(f"the picture {TOO_LARGE}") from error
    except Image.UnidentifiedImageError as error:
        raise HalationError(f"the {name} header is damaged, cut off or of an unsupported kind") from error
    except DECODE_ERRORS as error:
        raise HalationError(f"the {name} data is damaged or cut off ({error})") from error


def _upright_rgb(image: Image.Image) -> np.ndarray:
    image.load()  # Before the tag is read: loading a TIFF applies its orientation and clears it.
    turn = ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith("I"):
        image = _grey_to_8_bits(image)
    if image.has_transparency_data:
        image = on_white(image.convert("RGBA"))
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return np.asarray(image if turn is None else image.transpose(turn))


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey values, which Pillow's own conversion clips at 255."""
    bits = image.getexif()[ExifTags.Base.BitsPerSample] if image.format == "TIFF" else 16
    values = np.asarray(image)
    grey = np.rint(values * (255 / (2**bits - 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
