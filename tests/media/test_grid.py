import numpy as np
import pytest
from media.samples import noise

from halation.errors import HalationError
from halation.media import image_grid


@pytest.mark.parametrize("padding", [0, 2, 3])
def test_cells_lie_in_rows_on_black(padding):
    images = noise(6, 4, 5).reshape(2, 3, 4, 5, 3)
    expected = np.zeros((2 * 4 + 3 * padding, 3 * 5 + 4 * padding, 3), np.uint8)
    for row, col in np.ndindex(2, 3):
        top, left = padding + row * (4 + padding), padding + col * (5 + padding)
        expected[top : top + 4, left : left + 5] = images[row, col]
    np.testing.assert_array_equal(image_grid(images, padding), expected, strict=True)


def test_bad_arguments():
    with pytest.raises(HalationError, match="rows, cols"):
        image_grid(noise(2))
    with pytest.raises(HalationError, match="padding"):
        image_grid(noise(2)[None], -1)
