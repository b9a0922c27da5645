import shutil

import numpy as np
import pytest
from builders import write_class_folders, write_idx
from PIL import Image

from halation import HalationError
from halation.data.layouts import open_dataset
from halation.geometry import Size

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 6, 8), np.uint8)
LABELS = np.array([2, 0, 1, 1, 2], np.uint8)


def test_class_ids_follow_the_sorted_names(tmp_path):
    dataset = open_dataset(write_class_folders(tmp_path, ("pear", "apple"), each=2), by_class=True)
    assert (dataset.class_names, dataset.labels.tolist()) == (["apple", "pear"], [0, 0, 1, 1])
    clip = dataset.read(2, Size(16, 8), 1)
    assert clip.shape == (1, 8, 16, 3) and clip.mean((0, 1, 2)).argmax() == 0


def test_every_file_is_used_or_skipped_with_a_reason(tmp_path, caplog):
    write_class_folders(tmp_path, ("a", "b"), each=2)
    (tmp_path / "a/deeper").mkdir()
    (tmp_path / "empty").mkdir()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "b/dangling.png").symlink_to(tmp_path / "gone")
    for name in ("a/deeper/x.PNG", "loose.png", "a/.hidden.png"):
        shutil.copy(tmp_path / "a/0.png", tmp_path / name)
    for name in ("b/notes.txt", "b/Thumbs.db"):
        (tmp_path / name).write_text("not a picture")
    dataset = open_dataset(tmp_path, by_class=True)
    assert dataset.labels.tolist() == [0, 0, 0, 1, 1]
    assert len(dataset.skipped) == 4
    assert all(name in caplog.text for name in ("dangling.png", "notes.txt", "loose.png", "empty"))
    assert len(open_dataset(tmp_path, by_class=False)) == 6


def test_the_fingerprint_follows_the_pictures_and_not_their_place(tmp_path):
    first = write_class_folders(tmp_path / "first", each=2)
    Image.new("RGB", (8, 8), "red").save(first / "ant/flat.bmp")
    second = shutil.copytree(first, tmp_path / "second")
    assert open_dataset(first, True).fingerprint == open_dataset(second, True).fingerprint
    Image.new("RGB", (8, 8), "blue").save(second / "ant/flat.bmp")
    assert open_dataset(first, True).fingerprint != open_dataset(second, True).fingerprint


def test_nothing_usable(tmp_path):
    with pytest.raises(HalationError, match="nowhere does not exist"):
        open_dataset(tmp_path / "nowhere", True)
    with pytest.raises(HalationError, match="no usable picture"):
        open_dataset(tmp_path, True)
    Image.new("RGB", (8, 8)).save(tmp_path / "loose.png")
    with pytest.raises(HalationError, match="<class>/<picture>"):
        open_dataset(tmp_path, True)


@pytest.mark.parametrize(
    "names",
    [
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
        ("train-images.idx3-ubyte", "train-labels.idx1-ubyte"),
    ],
)
def test_idx_folders_give_their_training_split(tmp_path, names):
    write_idx(tmp_path / names[0], IMAGES)
    write_idx(tmp_path / names[1], LABELS)
    write_idx(tmp_path / "t10k-images-idx3-ubyte.gz", IMAGES[:2])
    write_idx(tmp_path / "t10k-labels-idx1-ubyte.gz", LABELS[:2])
    dataset = open_dataset(tmp_path, True)
    assert (dataset.labels.tolist(), dataset.class_names) == (LABELS.tolist(), ["0", "1", "2"])
    assert np.array_equal(dataset.read(3, None, 1)[0, ..., 1], IMAGES[3])
    assert len(open_dataset(tmp_path / "t10k-images-idx3-ubyte.gz", True)) == 2


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_broken_idx_files_are_named(tmp_path, suffix):
    images, labels = tmp_path / f"train-images-idx3-ubyte{suffix}", tmp_path / "train-labels-idx1-ubyte"
    write_idx(images, IMAGES)
    with pytest.raises(HalationError, match="has no train-labels-idx1-ubyte"):
        open_dataset(tmp_path, True)
    write_idx(labels, LABELS[:3])
    with pytest.raises(HalationError, match=r"5 images, but .* 3 labels"):
        open_dataset(tmp_path, True)
    images.write_bytes(images.read_bytes()[:100])
    with pytest.raises(HalationError, match=r"cut off|header promises"):
        open_dataset(tmp_path, True)
    images.write_text("<html>")
    with pytest.raises(HalationError, match="not an IDX file"):
        open_dataset(tmp_path, True)


def test_splits_are_not_taken_for_classes(tmp_path):
    for split in ("train", "val"):
        write_class_folders(tmp_path / split, each=1)
    with pytest.raises(HalationError, match="splits, not classes"):
        open_dataset(tmp_path, True)
