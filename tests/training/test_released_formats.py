"""`tests/stored/format1` was written by the first release: a fitted tokenizer, and a run on the pictures beside it.

The data has a cut-off picture and a video. `later_steps.jsonl` and `samples` are what that release went on to give.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import invoke, metric, saved_steps
from PIL import Image

import halation
from halation import HalationError, read_clip


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored/format1", tmp_path / "stored")


def resume(stored, steps):
    paths = [f"job.path_local={stored}/run", f"data.path={stored}/data", f"tokenizer.path={stored}/tokenizer"]
    return halation.train(stored / "run/config.yaml", [*paths, f"trainer.max_iter={steps}"])


def test_a_run_resumes_with_the_losses_that_its_release_gave(stored):
    resume(stored, 4)
    run = resume(stored, 6)
    rows = [json.loads(line) for line in (stored / "later_steps.jsonl").read_text().splitlines()]
    for key in ("train/loss", "train/grad_norm", "val/loss_ema"):
        expected = {row["step"]: row[key] for row in rows if key in row}
        assert len(expected) > 1 and {step: metric(run, key)[step] for step in expected} == pytest.approx(
            expected, rel=1e-4
        )
    assert saved_steps(run) == [2, 4, 6]


def test_its_changed_data_is_still_refused(stored):
    Image.new("RGB", (16, 16)).save(stored / "data/ant/0.png")
    with pytest.raises(HalationError, match=r"data.path \(contents\)"):
        resume(stored, 4)


def test_it_gives_the_same_samples(stored, tmp_path):
    invoke(
        "sample", stored / "run", "--tokenizer", stored / "tokenizer", "--out", tmp_path, "--num", 1, "--num-steps", 3
    )
    for name in ("0_0.png", "1_0.png"):
        assert np.abs(read_clip(tmp_path / name).astype(int) - read_clip(stored / "samples" / name)).max() <= 1
