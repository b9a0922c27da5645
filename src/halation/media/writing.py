"""Write PNG and MP4 files atomically, and arrange pictures in a grid."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from halation.errors import HalationError
from halation.files import atomic
from halation.media.display import SCALING
from halation.media.pixels import check_rgb
from halation.media.sound import LAYOUTS

BT709 = 1  # This is its code point in ITU-T H.273, for the matrix, the primaries and the transfer alike.
# Without cpu-independent, x264's AVX-512 code reads uninitialised memory, and its output changes from run to run.
QUALITY = {"crf": "14", "preset": "fast", "x264-params": "cpu-independent=1"}
SOUND_BITS_PER_CHANNEL = 96_000  # a second


def write_png(path: str | os.PathLike[str], image: np.ndarray) -> None:
    """Write uint8 [H, W, 3] atomically, creating the parent folders."""
    check_rgb(image, "H", "W")
    with atomic(Path(path)) as scratch:
        Image.fromarray(image).save(scratch, format="PNG")


def image_grid(images: np.ndarray, padding: int = 2) -> np.ndarray:
    """Join uint8 [rows, cols, H, W, 3] into one picture, with `padding` black pixels between cells and around them."""
    check_rgb(images, "rows", "cols", "H", "W")
    if padding < 0:
        raise HalationError(f"padding must be 0 or more, got {padding}")
    cells = np.pad(images, [(0, 0), (0, 0), (padding, 0), (padding, 0), (0, 0)])
    rows, cols, height, width, _ = cells.shape
    grid = cells.swapaxes(1, 2).reshape(rows * height, cols * width, 3)
    return np.pad(grid, [(0, padding), (0, padding), (0, 0)])


def write_mp4(
    path: str | os.PathLike[str], frames: np.ndarray, fps: float, sound: np.ndarray | None = None, sound_rate: int = 0
) -> None:
    """Write uint8 [T, H, W, 3] as H.264, and float32 [channels, samples] as AAC, atomically.

    An odd width or height, which 4:2:0 cannot hold, is stored as 4:4:4.
    """
    check_rgb(frames, "T", "H", "W")
    rate = _rate(path, fps)
    if sound is not None:
        if sound.dtype != np.float32 or sound.ndim != 2 or not sound.size or len(sound) not in LAYOUTS:
            expected = "non-empty float32 [channels, samples] of 1 or 2 channels"
            raise HalationError(f"cannot write {path}: sound must be {expected}, got {sound.dtype} {list(sound.shape)}")
        if not np.isfinite(sound).all():
            raise HalationError(f"cannot write {path}: sound must be finite")
        if sound_rate < 1:
            raise HalationError(f"cannot write {path}: sound_rate must be positive, got {sound_rate}")
    with _open_mp4(path) as container:
        packets = list(_encode_frames(container, [frames], rate))
        if sound is not None:
            packets += _encode_sound(container, sound, sound_rate)
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))


def stream_mp4(path: str | os.PathLike[str], blocks: Iterable[np.ndarray], fps: float) -> None:
    """Write blocks of uint8 [T, H, W, 3] as they come. The file has its name once the last is written."""
    rate = _rate(path, fps)
    with _open_mp4(path) as container:
        for packet in _encode_frames(container, blocks, rate):
            container.mux(packet)


def _rate(path: str | os.PathLike[str], fps: float) -> Fraction:
    if not 0.001 <= fps < math.inf:
        raise HalationError(f"cannot write {path}: fps must be finite and 0.001 or more, got {fps}")
    return Fraction(fps).limit_denominator(1001)


@contextmanager
def _open_mp4(path: str | os.PathLike[str]) -> Iterator[OutputContainer]:
    with atomic(Path(path)) as scratch:
        try:
            # The prefix keeps FFmpeg from reading a protocol from a name with a colon.
            with av.open(f"file:{scratch}", "w", "mp4", container_options={"movflags": "faststart"}) as container:
                yield container
        except av.FFmpegError as error:
            raise HalationError(f"cannot write {path}: {error.strerror}") from error


def _encode_frames(container: OutputContainer, blocks: Iterable[np.ndarray], rate: Fraction) -> Iterator[av.Packet]:
    frames = chain.from_iterable(blocks)
    height, width, _ = (first := next(frames)).shape
    stream = container.add_stream("libx264", rate, options=dict(QUALITY))
    encoder = stream.codec_context
    encoder.width, encoder.height = width, height
    encoder.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
    encoder.colorspace = encoder.color_primaries = encoder.color_trc = BT709
    encoder.color_range = ColorRange.MPEG
    reformatter = VideoReformatter()
    for index, pixels in enumerate(chain([first], frames)):
        frame = reformatter.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
            format=encoder.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=SCALING,
        )
        frame.pts, frame.time_base = index, 1 / rate
        yield from stream.encode(frame)
    yield from stream.encode()


def _encode_sound(container: OutputContainer, sound: np.ndarray, rate: int) -> list[av.Packet]:
    layout = LAYOUTS[len(sound)]
    # AAC knows only some rates; PyAV resamples to the stream's.
    rates = av.Codec("aac", "w").audio_rates or [rate]
    stream = container.add_stream("aac", min((known for known in rates if known >= rate), default=max(rates)))
    stream.codec_context.layout, stream.codec_context.bit_rate = layout, SOUND_BITS_PER_CHANNEL * len(sound)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound), "fltp", layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    return stream.encode(frame) + stream.encode()
