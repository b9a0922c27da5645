import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media.samples import noise
from PIL import Image

from halation.errors import HalationError
from halation.media import resize_and_crop

sizes = st.tuples(st.integers(1, 200), st.integers(1, 200))


def test_a_frame_of_that_size_is_returned_itself():
    frame = noise(1)[0]
    assert resize_and_crop(frame, (64, 32)) is frame


def test_cropping_alone_is_exact_and_central():
    frame = noise(1)[0]
    np.testing.assert_array_equal(resize_and_crop(frame, (32, 32)), frame[:, 16:48])
    np.testing.assert_array_equal(resize_and_crop(frame, (64, 11)), frame[10:21])


@pytest.mark.parametrize("side", [8, 64])
def test_equals_bicubic_scaling_and_then_cropping(side):
    frame = noise(1)[0]
    scaled = np.asarray(Image.fromarray(frame).resize((2 * side, side), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(resize_and_crop(frame, (side, side)), scaled[:, side // 2 : side // 2 + side])


@given(sizes, sizes)
def test_any_size_is_covered(source, size):
    result = resize_and_crop(np.full((*source, 3), 77, np.uint8), size)
    assert result.shape == (size[1], size[0], 3)
    assert (result == 77).all()


@pytest.mark.parametrize("frame", [np.zeros((4, 4, 3)), np.zeros((4, 4), np.uint8), np.zeros((0, 4, 3), np.uint8)])
def test_other_arrays_are_refused(frame):
    with pytest.raises(HalationError, match=r"uint8 \[H, W, 3\]"):
        resize_and_crop(frame, (2, 2))


@pytest.mark.parametrize(("place", "left", "top"), [(0, 0, 0), (0.25, 8, 5), (1, 32, 21)])
def test_crop_places_the_box_in_the_slack(place, left, top):
    frame = noise(1)[0]
    np.testing.assert_array_equal(resize_and_crop(frame, (32, 32), (place, 0.9)), frame[:, left : left + 32])
    np.testing.assert_array_equal(resize_and_crop(frame, (64, 11), (0.9, place)), frame[top : top + 11])


@pytest.mark.parametrize("crop", [(-0.1, 0), (0, 1.1), (float("nan"), 0)])
def test_a_crop_outside_the_frame_is_refused(crop):
    with pytest.raises(HalationError, match="crop must"):
        resize_and_crop(noise(1)[0], (8, 8), crop)
