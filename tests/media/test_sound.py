import tarfile
from fractions import Fraction

import av
import numpy as np
import pytest
from media.samples import ramp, write_video

from halation.errors import HalationError
from halation.media import Source, probe, read_clip, read_sound

FPS, RATE = 25, 48000
FLASHES = (0, 13, 40, 63)  # among 75 frames


def click(times_s):
    """A short burst that peaks at time 0, and is low enough for any rate."""
    return 0.8 * np.exp(-((times_s / 0.001) ** 2)) * np.cos(2 * np.pi * 1000 * times_s)


def write_flashes(path, codec="aac", video_s=0.0, sound_s=0.0):
    """White frames, each with a click 20 ms into it. The streams start at the times given, and the sound is stereo."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", FPS, {"g": "10"}, width=32, height=32)
        audio = container.add_stream(codec, RATE, layout="stereo")
        packets = []
        for index in range(75):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 255 * (index in FLASHES), np.uint8))
            frame.pts, frame.time_base = round(video_s * FPS) + index, Fraction(1, FPS)
            packets += video.encode(frame)
        times_s = np.arange(round(sound_s * RATE), round((video_s + 3) * RATE)) / RATE
        wave = sum(click(times_s - video_s - index / FPS - 0.02) for index in FLASHES)
        frame = av.AudioFrame.from_ndarray(np.float32([wave, wave / 2]), "fltp", "stereo")
        frame.sample_rate, frame.pts, frame.time_base = RATE, round(sound_s * RATE), Fraction(1, RATE)
        packets += video.encode() + audio.encode(frame) + audio.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def assert_clicks_with_flashes(source, count, after_s=0.0):
    flashes = np.flatnonzero(read_clip(source, FPS).mean(axis=(1, 2, 3)) > 128) / FPS
    assert len(flashes) == count
    for flash_s in flashes[flashes >= after_s]:
        for lead_s, rate in [(0.0, RATE), (0.3, 16000)]:
            sound = read_sound(source, flash_s - lead_s, lead_s + 0.1, rate, 2)
            assert sound[0].argmax() / rate - lead_s == pytest.approx(0.02, abs=1e-3), flash_s
            assert sound.max(axis=1) == pytest.approx([0.8, 0.4], abs=0.15)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "aac"),
        ("a.mov", "pcm_s16le"),
        ("a.mkv", "aac"),
        ("a.mkv", "libopus"),
        ("a.mkv", "flac"),
        ("a.ts", "aac"),
        ("a.ts", "mp2"),
        ("a.flv", "aac"),
    ],
)
@pytest.mark.parametrize(("video_s", "sound_s"), [(0, 0), (1, 0.3), (2, 2.4)])
def test_clicks_sound_with_their_flashes(tmp_path, name, codec, video_s, sound_s):
    path = write_flashes(tmp_path / name, codec, video_s, sound_s)
    assert probe(path).has_sound
    assert_clicks_with_flashes(path, 4, sound_s - video_s)


def test_avi(tmp_path):
    with av.open(tmp_path / "a.avi", "w") as container:  # It has no timestamps: both streams simply start together.
        video = container.add_stream("mpeg4", FPS, {"bf": "2"}, width=32, height=32)
        audio = container.add_stream("pcm_s16le", RATE, layout="stereo")
        for index in range(75):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 255 * (index in FLASHES), np.uint8))
            wave = click(np.arange(RATE // FPS) / RATE - 0.02) * (index in FLASHES)
            sound = av.AudioFrame.from_ndarray(np.float32([wave, wave / 2]), "fltp", "stereo")
            sound.sample_rate = RATE
            container.mux(video.encode(frame) + audio.encode(sound))
        container.mux(video.encode() + audio.encode())
    assert_clicks_with_flashes(tmp_path / "a.avi", 4)


def test_joined_recordings_in_an_archive(tmp_path):
    parts = [write_flashes(tmp_path / "a.ts", "aac", video_s, 0.3).read_bytes() for video_s in (1, 0.4)]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a.ts", "a.ts")
    with tarfile.open(tmp_path / "a.tar") as archive:
        info = archive.getmember("a.ts")
    assert_clicks_with_flashes(Source(str(tmp_path / "a.tar"), "a.ts", info.offset_data, info.size), 8)


def test_lossless_sound_is_exact_and_zero_outside_the_track(tmp_path):
    sound = read_sound(write_flashes(tmp_path / "a.mov", "pcm_f32le", 0, 0.4), -1, 5, RATE, 2)
    times_s = np.arange(-RATE, 4 * RATE) / RATE
    wave = sum(click(times_s - index / FPS - 0.02) for index in FLASHES[1:])
    assert sound.dtype == np.float32
    np.testing.assert_allclose(sound, [wave, wave / 2], atol=1e-6)


def test_stereo_is_averaged_to_mono(tmp_path):
    path = write_flashes(tmp_path / "a.mov", "pcm_f32le")
    np.testing.assert_allclose(read_sound(path, 1, 1, RATE, 1)[0], read_sound(path, 1, 1, RATE, 2).mean(0), atol=1e-6)


@pytest.mark.parametrize("start_s", [0, 100])
def test_no_sound_is_silence(tmp_path, start_s):
    for path in (write_video(tmp_path / "a.mp4", ramp(4)), write_video(tmp_path / "b.mp4", ramp(4), sound_s=1)):
        np.testing.assert_allclose(read_sound(path, start_s, 0.33, 22050, 2), np.zeros((2, 7276)), atol=1e-6)


@pytest.mark.parametrize("arguments", [(np.nan, 1, 8000, 1), (0, -1, 8000, 1), (0, 1, 0, 1), (0, 1, 8000, 0)])
def test_bad_arguments(tmp_path, arguments):
    with pytest.raises(HalationError, match=r"a\.mp4: sound needs"):
        read_sound(write_video(tmp_path / "a.mp4", ramp(1)), *arguments)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_adjoining_reads_fit_together(tmp_path, rate):
    path = write_flashes(tmp_path / "a.mov", "pcm_s16le")
    parts = [read_sound(path, start_s, 0.54, rate, 2) for start_s in (0, 0.54, 1.08, 1.62)]  # Two cut through a click.
    np.testing.assert_allclose(np.concatenate(parts, axis=1), read_sound(path, 0, 2.16, rate, 2), atol=1e-4)


def test_surround_sound_is_mixed_down_within_full_scale(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        video = container.add_stream("ffv1", FPS, width=64, height=32)
        audio = container.add_stream("pcm_s16le", RATE, layout="5.1")
        sound = av.AudioFrame.from_ndarray(np.full((6, RATE), 0.9, np.float32), "fltp", "5.1")
        sound.sample_rate = RATE
        container.mux(video.encode(av.VideoFrame.from_ndarray(ramp(1)[0])) + video.encode() + audio.encode(sound))
    np.testing.assert_allclose(read_sound(tmp_path / "a.mkv", 0.1, 0.5, 16000, 2), 0.9, atol=1e-3)
