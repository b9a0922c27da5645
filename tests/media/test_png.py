import numpy as np
import pytest
from media.samples import noise

from halation.errors import HalationError
from halation.media import read_clip, write_png


def test_round_trip_into_new_folders(tmp_path):
    path = tmp_path / "new/folder/a.png"
    image = noise(1)[0, ::-1]
    write_png(path, image)
    np.testing.assert_array_equal(read_clip(path)[0], image)
    assert list(path.parent.iterdir()) == [path]


def test_an_open_reader_keeps_the_old_picture(tmp_path):
    path = tmp_path / "a.png"
    old, new = noise(2)
    write_png(path, old)
    before = path.read_bytes()
    with path.open("rb") as reader:
        write_png(path, new)
        assert reader.read() == before
    np.testing.assert_array_equal(read_clip(path)[0], new)


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "a.png").mkdir()
    with pytest.raises(HalationError, match=r"cannot write .*a\.png"):
        write_png(tmp_path / "a.png", noise(1)[0])
    assert list(tmp_path.iterdir()) == [tmp_path / "a.png"]


def test_floats_are_refused(tmp_path):
    with pytest.raises(HalationError, match="float64"):
        write_png(tmp_path / "a.png", np.zeros((4, 4, 3)))
