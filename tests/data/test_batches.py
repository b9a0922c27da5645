import shutil

import numpy as np
import pytest
import torch
from builders import assert_same_run, metric, write_class_folders
from hypothesis import given
from hypothesis import strategies as st
from media.samples import cut

from halation import HalationError, read_clip
from halation.callbacks import Callback
from halation.data.order import SampleOrder


class Watch(Callback):
    """Keeps every micro-batch, and cuts files once the scan has found them sound."""

    def __init__(self, spoil=()):
        self.batches, self.spoil = [], spoil

    def on_train_start(self, model, iteration):
        for path in self.spoil:
            cut(path, 0.5)

    def on_training_step_start(self, model, data_batch, iteration):
        self.batches.append(data_batch)

    def all(self, key):
        return [value for batch in self.batches for value in batch[key]]


@given(samples=st.integers(4, 40), held_out=st.integers(0, 3), batch=st.integers(1, 50), seed=st.integers(0, 2**63 - 1))
def test_each_epoch_has_every_training_sample_once(samples, held_out, batch, seed):
    order, epoch = SampleOrder(samples, held_out, batch, seed), samples - held_out
    indices, seeds = zip(*(draw for step in range(2 * epoch // batch + 1) for draw in order.draws(step)), strict=True)
    kept_back = [index for index, _ in order.held_out]
    for seen in (indices[:epoch], indices[epoch : 2 * epoch]):
        assert sorted([*seen, *kept_back]) == list(range(samples))
    assert len(set(seeds)) == len(seeds)
    assert order.draws(1) == SampleOrder(samples, held_out, batch, seed).draws(1)


def test_the_seed_and_the_epoch_change_the_order_but_not_the_split():
    one, other = (SampleOrder(100, None, 95, seed) for seed in (0, 1))
    assert one.held_out == other.held_out and len(one.held_out) == 5
    assert len({tuple(index for index, _ in draws) for draws in (one.draws(0), one.draws(1), other.draws(0))}) == 3


@given(groups=st.lists(st.integers(0, 9), min_size=1, max_size=60), held_out=st.none() | st.integers(0, 8))
def test_samples_of_one_file_fall_on_one_side_of_the_split(groups, held_out):
    groups = np.array([*groups, *range(10, 30)])
    order = SampleOrder(len(groups), held_out, 1, 0, groups)
    held = [index for index, _ in order.held_out]
    assert sorted([*held, *order.training]) == list(range(len(groups)))
    assert not set(groups[held]) & set(groups[order.training])
    assert 0 <= len(held) - (len(groups) // 20 if held_out is None else held_out) < np.bincount(groups).max()


def test_pixels_and_labels_belong_together(train):
    train("trainer.max_iter=2", callbacks=[watch := Watch()])
    pixels = watch.batches[0]["pixels"]
    assert pixels.shape == (8, 3, 1, 32, 32) and pixels.min() == -1
    assert torch.equal(pixels.mean((2, 3, 4)).argmax(1), watch.batches[0]["labels"])


def test_a_mixed_batch_holds_windows_of_its_files_with_their_captions_and_sound(train_mot, clips):
    train_mot("data.held_out=0", "model.sound.enabled=true", "data.num_workers=1", callbacks=[watch := Watch()])
    assert set(watch.all("names")) == {str(path) for path in clips.iterdir() if path.suffix != ".txt"}
    for name, pixels, caption, sound in zip(*map(watch.all, ("names", "pixels", "captions", "sounds")), strict=True):
        frames = ((pixels.movedim(0, -1) + 1) * 127.5).round().numpy()
        whole = read_clip(name, size=(24, 24) if "square" in name else (32, 16))
        assert any(np.array_equal(frames, whole[start : start + len(frames)]) for start in range(len(whole)))
        assert caption == (clips / name).with_suffix(".txt").read_text() and (sound is not None) == ("loud" in name)


def test_a_file_that_goes_bad_is_named_and_replaced_repeatably_even_across_a_restart(train, tmp_path, caplog):
    def run(name, *stages):
        data = write_class_folders(tmp_path / name, each=3)
        watch = Watch([data / "bee/1.png"])
        for overrides in stages:
            train(f"data.path={data}", "data.held_out=2", *overrides, callbacks=[watch], run=tmp_path / f"{name}-run")
        return tmp_path / f"{name}-run", watch

    whole, watch = run("whole", ["trainer.max_iter=6"])
    assert caplog.text.count("bee/1.png") == 1 and len(watch.all("names")) == 6 * 8
    assert torch.equal(torch.stack(watch.all("pixels")).mean((2, 3, 4)).argmax(1), torch.stack(watch.all("labels")))
    assert_same_run(run("parts", ["trainer.max_iter=3"], ["trainer.max_iter=6", "data.num_workers=2"])[0], whole)

    deleted, _ = run("deleted", ["trainer.max_iter=3"])
    settings = (f"data.path={tmp_path}/deleted", "data.held_out=2")
    shutil.copy(tmp_path / "deleted/bee/0.png", tmp_path / "deleted/bee/1.png")
    with pytest.raises(HalationError, match=r"changed \(restore it, or delete it.*\): bee/1.png"):
        train(*settings, run=deleted)
    (tmp_path / "deleted/bee/1.png").unlink()
    for _ in range(2):  # The second start has only the first one's record of the file.
        train(*settings, "trainer.max_iter=6", run=deleted)
    assert_same_run(deleted, whole)
    (tmp_path / "deleted/ant/1.png").unlink()
    with pytest.raises(HalationError, match=r"gone: ant/1.png, bee/1.png"):
        train(*settings, run=deleted)


def test_data_that_all_goes_bad_stops_with_a_plain_message(train, tmp_path):
    data = write_class_folders(tmp_path / "data", each=1)
    with pytest.raises(HalationError, match=r"^20 samples in a row in .* were unreadable"):
        train(f"data.path={data}", "data.num_workers=2", callbacks=[Watch(list(data.glob("*/*")))])


def test_a_bad_held_out_file_is_left_out_of_the_mean(train, pictures, tmp_path):
    data, frozen = shutil.copytree(pictures, tmp_path / "data"), ("optimizer.lr=0", "trainer.max_iter=1")
    second = sorted(data.glob("*/*"))[SampleOrder(42, 2, 8, 0).held_out[1][0]]
    first_alone = train("data.held_out=1", *frozen, run=tmp_path / "one")
    both = train(f"data.path={data}", "data.held_out=2", *frozen, callbacks=[Watch([second])])
    assert metric(both, "val/loss") == pytest.approx(metric(first_alone, "val/loss"), rel=1e-5)


def test_a_dit_trains_on_buckets(train, clips, tmp_path):
    shutil.copytree(clips, tmp_path / "data/only")
    train(f"data.path={tmp_path}/data", "data.size=[32x16,32x32]", "trainer.max_iter=1", callbacks=[watch := Watch()])
    assert {pixels.shape for pixels in watch.all("pixels")} == {(3, 1, 16, 32), (3, 1, 32, 32)}
