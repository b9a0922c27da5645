"""Media files for the tests, made on the spot."""

from fractions import Fraction

import av
import numpy as np
import pytest

from halation.errors import HalationError
from halation.media import check_readable, probe, read_clip

COLOURS = np.array([[[200, 30, 30], [30, 180, 60]], [[40, 60, 200], [128, 128, 128]]], np.uint8)


def quadrants(width=64, height=32):
    return COLOURS.repeat(height // 2, 0).repeat(width // 2, 1)


def ramp(count):
    """Grey frames of levels 0, 10, 20, ..."""
    return [np.full((32, 64, 3), 10 * index, np.uint8) for index in range(count)]


def noise(count, height=32, width=64):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def ramp_indices(clip):
    return np.rint(clip.mean(axis=(1, 2, 3)) / 10).astype(int).tolist()


def assert_shows(clip, picture, levels=3):
    """Every frame has the picture's size, and its colours at the centres of the quadrants."""
    assert (clip.dtype, clip.shape[1:]) == (np.uint8, picture.shape)
    height, width, _ = picture.shape
    centres = np.s_[..., height // 4 :: height // 2, width // 4 :: width // 2, :]
    assert np.abs(clip[centres].astype(int) - picture[centres]).max() <= levels


def assert_refused(path, cause, *, by_header=True):
    for read in (read_clip, probe, check_readable) if by_header else (read_clip, probe):
        with pytest.raises(HalationError) as caught:
            read(path)
        before, name, after = str(caught.value).partition(str(path))
        assert name and cause in before + after


def cut(path, fraction):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * fraction)])
    return path


def write_video(
    path,
    frames,
    codec="libx264",
    pix_fmt="yuv420p",
    *,
    rate=16,
    times_ms=None,
    sound_s=0,
    muxer=None,
    turn=None,
    options=None,
    **tags,
):
    """Encode RGB or RGBA arrays, or ready frames. `tags` are set on the encoder and convert no pixel."""
    frames = [
        av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgba" if frame.shape[-1] == 4 else "rgb24")
        if isinstance(frame, np.ndarray)
        else frame
        for frame in frames
    ]
    with av.open(f"file:{path}", "w", container_options=muxer) as container:
        quality = {"crf": "4"} if codec.startswith("lib") else {}
        stream = container.add_stream(codec, rate, options=quality | (options or {}))
        for name, value in ({"width": frames[0].width, "height": frames[0].height, "pix_fmt": pix_fmt} | tags).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        if times_ms:
            stream.codec_context.time_base = Fraction(1, 1000)
        sound = container.add_stream("aac", 8000, layout="mono") if sound_s else None
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = (
                (times_ms[index], Fraction(1, 1000)) if times_ms else (index, 1 / Fraction(rate))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            container.mux(encode_silence(sound, sound_s))
    return path


def encode_silence(stream, seconds):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    return stream.encode(silence) + stream.encode()
