import json

import numpy as np
import pytest

from halation.errors import HalationError
from halation.media import check_readable, read_clip


def entries(shared, key):
    listed = json.loads((shared / "inputs/media.json").read_text())
    assert all(entry.keys() & {"quadrants", "grey_levels", "refused"} for entry in listed.values())
    chosen = [(shared / "inputs/media" / name, entry) for name, entry in listed.items() if key in entry]
    assert chosen
    return chosen


def test_shapes_and_colours(shared):
    for path, entry in entries(shared, "quadrants"):
        check_readable(path)
        clip = read_clip(path)
        height, width = entry["height"], entry["width"]
        assert (clip.dtype, clip.shape) == (np.uint8, (entry["frames"], height, width, 3)), path.name
        centres = clip[:, [height // 4] * 2 + [3 * height // 4] * 2, [width // 4, 3 * width // 4] * 2]
        assert np.abs(centres - np.array(entry["quadrants"])).max() <= 6, path.name


def test_frames_picked_by_timestamp(shared):
    for path, entry in entries(shared, "grey_levels"):
        assert read_clip(path, entry["fps"])[:, 0, 0, 0].tolist() == entry["grey_levels"], path.name


@pytest.mark.parametrize("read", [read_clip, check_readable])
def test_refusals(shared, read):
    for path, _ in entries(shared, "refused"):
        with pytest.raises(HalationError, match=path.name):
            read(path)
