import json

import av
import numpy as np
import pytest

from halation.errors import HalationError
from halation.media import check_readable, probe, read_at, read_clip, read_sound
from halation.media.opening import open_media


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
        assert probe(path)[:3] == (width, height, entry["frames"]), path.name
        centres = clip[:, [height // 4] * 2 + [3 * height // 4] * 2, [width // 4, 3 * width // 4] * 2]
        assert np.abs(centres - np.array(entry["quadrants"])).max() <= 6, path.name


def test_frames_picked_by_timestamp(shared):
    for path, entry in entries(shared, "grey_levels"):
        assert read_clip(path, entry["fps"])[:, 0, 0, 0].tolist() == entry["grey_levels"], path.name


@pytest.mark.parametrize("read", [read_clip, check_readable, probe])
def test_refusals(shared, read):
    for path, _ in entries(shared, "refused"):
        with pytest.raises(HalationError, match=path.name):
            read(path)


def test_the_end_of_each_file_is_found_by_seeking(shared):
    for path, _ in entries(shared, "quadrants") + entries(shared, "grey_levels"):
        clip, found = read_clip(path, 5), probe(path)
        assert found.count_at(5) == len(clip), path.name
        np.testing.assert_array_equal(read_at(path, [(len(clip) - 1) / 5]), clip[-1:], path.name)


@pytest.mark.parametrize("name", ["bottle-detection", "car-detection", "cockatoo", "nasa_13013", "realshort"])
def test_real_clips(shared, name):
    path = shared / f"data/clips/{name}.mp4"
    found = probe(path)
    with av.open(path) as container:
        assert found.has_sound == bool(container.streams.audio)
    with open_media(path) as video:  # Decodes every frame from the start, and converts few.
        wanted = range(found.frames - 30, found.frames, 7)
        frames = [frame.render() if index in wanted else None for index, frame in enumerate(video.frames())]
    assert len(frames) == found.frames
    window = read_at(path, [found.time_of(index) for index in wanted])
    np.testing.assert_array_equal(window, [frames[index] for index in wanted])
    assert window.shape[1:3] == (found.height, found.width)
    whole, part = read_sound(path, 0, 1.2, 16000, 1), read_sound(path, 0.7, 0.5, 16000, 1)
    assert np.linalg.norm(part - whole[:, 11200:]) <= 0.2 * np.linalg.norm(part)
