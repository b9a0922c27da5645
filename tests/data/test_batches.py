from pathlib import Path

import pytest
import torch
from builders import write_class_folders
from hypothesis import given
from hypothesis import strategies as st
from media.samples import cut

from halation import HalationError
from halation.data.batches import Batches
from halation.data.config import DataConfig
from halation.data.layouts import open_dataset
from halation.data.order import SampleOrder


def load(folder, accumulation=1, workers=0, start=0):
    config = DataConfig(path=str(folder), size="32x32", global_batch_size=4, num_workers=workers)
    batches = list(Batches(open_dataset(folder, True), config, 0, accumulation, torch.device("cpu")).training(start, 6))
    return {key: torch.cat([torch.as_tensor(batch[key]) for batch in batches]) for key in ("pixels", "labels", "seeds")}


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


def test_pixels_and_labels_belong_together(pictures):
    loaded = load(pictures)
    assert loaded["pixels"].shape == (24, 3, 1, 32, 32) and loaded["pixels"].min() == -1
    assert torch.equal(loaded["pixels"].mean((2, 3, 4)).argmax(1), loaded["labels"])


def test_a_file_that_fails_to_decode_is_named_and_replaced_repeatably(tmp_path, caplog):
    write_class_folders(tmp_path, each=3)
    cut(tmp_path / "bee/1.png", 0.5)
    whole = load(tmp_path)
    assert caplog.text.count("bee/1.png") == 1
    assert torch.equal(whole["pixels"].mean((2, 3, 4)).argmax(1), whole["labels"])
    later = load(tmp_path, accumulation=2, workers=2, start=2)
    torch.testing.assert_close(later, {key: values[8:] for key, values in whole.items()}, rtol=0, atol=0)


def test_data_that_is_all_bad_stops_with_a_plain_message(tmp_path):
    for path in write_class_folders(tmp_path, each=1).glob("*/*"):
        cut(path, 0.5)
    with pytest.raises(HalationError, match=r"^20 samples in a row in .* were unreadable"):
        load(tmp_path, workers=2)


@pytest.mark.parametrize("held_out", [1, 3])
def test_a_bad_held_out_file_is_left_out(tmp_path, held_out):
    dataset = open_dataset(write_class_folders(tmp_path, each=3), True)
    config = DataConfig(path=str(tmp_path), size="32x32", held_out=held_out)
    batches = Batches(dataset, config, 0, 1, torch.device("cpu"))
    cut(Path(dataset.paths[batches.order.held_out[0][0]]), 0.5)
    assert sum(len(batch["labels"]) for batch in batches.held_out()) == held_out - 1
