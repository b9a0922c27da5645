import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halation import HalationError
from halation.geometry import Size, check_size, parse_size, trim_frames


def test_sizes_are_width_first():
    assert parse_size("832x480") == Size(width=832, height=480)


@pytest.mark.parametrize("text", ["", "32", "32x", "0x32", "-8x8", "8x8x8", "8.5x8"])
def test_other_text_is_no_size(text):
    with pytest.raises(HalationError, match="WIDTHxHEIGHT"):
        parse_size(text)


@given(st.integers(1, 300), st.integers(1, 300).filter(lambda side: side % 8), st.sampled_from([8, 16, 32]))
def test_suggested_sizes_are_valid_and_near(width, height, multiple):
    with pytest.raises(HalationError) as caught:
        check_size(Size(width, height), multiple, "size", "why")
    suggestions = [parse_size(text) for text in re.findall(r"\d+x\d+", str(caught.value).partition("use")[2])]
    assert suggestions
    for size in suggestions:
        check_size(size, multiple, "size", "why")
        assert abs(size.width - width) < multiple and abs(size.height - height) < multiple


@given(st.integers(1, 1000))
def test_trimming_drops_fewer_than_four_frames(frames):
    assert trim_frames(frames) % 4 == 1 and 0 <= frames - trim_frames(frames) < 4
