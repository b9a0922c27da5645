import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halation import HalationError
from halation.data.framing import Framing, Timeline
from halation.data.records import Episode, FrameSpan
from halation.geometry import TIERS, Size, parse_resolutions
from halation.media import Probe

sides = st.integers(1, 8192)


def video(frames, rate):
    return Probe(64, 32, frames, frames / rate, False, None)


@given(tier=st.sampled_from(list(TIERS)), width=sides, height=sides)
def test_a_bucket_crops_away_no_more_than_any_other(tier, width, height):
    def kept(size):
        return math.prod(size) / (width * height * max(size.width / width, size.height / height) ** 2)

    buckets = parse_resolutions([tier])
    assert kept(Framing(tuple(buckets)).size_for(width, height)) == pytest.approx(max(map(kept, buckets)))


def test_buckets_of_one_aspect_ratio_are_told_apart_by_area():
    framing = Framing((Size(64, 32), Size(256, 128), Size(64, 64)))
    assert [framing.size_for(*size) for size in [(80, 40), (1920, 1080), (900, 800)]] == [
        (64, 32),
        (256, 128),
        (64, 64),
    ]
    assert Framing(multiple=16).size_for(51, 9) == (48, 16)


@given(length=st.integers(1, 3000), bound=st.integers(0, 30), most=st.integers(1, 40))
def test_windows_are_whole_distinct_and_span_the_clip(length, bound, most):
    framing = Framing(frames=4 * bound + 1, windows=most)
    frames, starts = framing.frames_for(length), framing.starts(length)
    assert frames % 4 == 1 and 0 <= min(length, framing.frames) - frames < 4
    assert starts[0] == 0 and starts == sorted(set(starts)) and len(starts) <= most
    assert len(starts) == 1 or starts[-1] + frames == length
    if frames > 1 and len(starts) < most:
        assert abs(len(starts) * frames - length) <= frames / 2


def test_without_a_limit_a_window_starts_at_every_frame():
    assert list(Framing(frames=5, windows=None).starts(8)) == [0, 1, 2, 3]


@given(start=st.integers(0, 50), count=st.integers(1, 60), step=st.integers(1, 4), fps=st.none() | st.floats(1, 90))
def test_a_span_stays_within_its_own_frames(start, count, step, fps):
    timeline = Timeline(video(120, 29.97), FrameSpan(start, start + count, step), fps)
    shown = [math.floor((timeline.time_of(frame) + 1e-3) * 29.97) for frame in range(timeline.length)]
    assert shown[0] == start and shown[-1] < start + count
    if fps is None:
        assert shown == list(range(start, start + count, step)) and timeline.fps == pytest.approx(29.97 / step)
    else:
        assert abs(timeline.length - count / 29.97 * fps) < 1.001


def test_parts_that_the_file_does_not_have():
    with pytest.raises(HalationError, match="starts at frame 20, but it has 20"):
        Timeline(video(20, 10), FrameSpan(20, 30), None)
    with pytest.raises(HalationError, match=r"episode 1 runs to 2\.02 s, but the video ends at 2\.00 s"):
        Timeline(video(20, 10), Episode("episode 1", 1.0, 10, np.zeros((11, 1))), None)
