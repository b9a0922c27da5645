"""`tests/stored` holds what earlier releases wrote. In each folder, `later_steps.jsonl` and the samples are what that
release went on to give.

`format1` is a fitted tokenizer and a DiT's run, on data with a cut-off picture and a video. `format2` is an OmniMoT's
run on two ranks and a Wan's LoRA run, with their exports, and the cache of latents and text that they shared.
"""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import contents, invoke, metric, saved_steps
from PIL import Image

import halation
from halation import HalationError, read_clip


@pytest.fixture
def first(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored/format1", tmp_path / "stored")


@pytest.fixture
def second(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored/format2", tmp_path / "stored")


def resume(stored, steps):
    paths = [f"job.path_local={stored}/run", f"data.path={stored}/data", f"tokenizer.path={stored}/tokenizer"]
    return halation.train(stored / "run/config.yaml", [*paths, f"trainer.max_iter={steps}"])


def assert_goes_on_as_released(run):
    rows = [json.loads(line) for line in (run.parent / "later_steps.jsonl").read_text().splitlines()]
    for key in ("train/loss", "train/grad_norm", "val/loss_ema"):
        expected = {row["step"]: row[key] for row in rows if key in row}
        assert len(expected) > 1
        assert {step: metric(run, key)[step] for step in expected} == pytest.approx(expected, rel=1e-5)
    assert saved_steps(run) == [2, 4, 6]


def assert_same_picture(path, expected):
    assert np.abs(read_clip(path).astype(int) - read_clip(expected)).max() <= 1


def test_a_run_resumes_with_the_losses_that_its_release_gave(first):
    resume(first, 4)
    assert_goes_on_as_released(resume(first, 6))


def test_its_changed_data_is_still_refused(first):
    Image.new("RGB", (16, 16)).save(first / "data/ant/0.png")
    with pytest.raises(HalationError, match=r"data.path \(contents\)"):
        resume(first, 4)


def test_it_gives_the_same_samples(first, tmp_path):
    invoke("sample", first / "run", "--tokenizer", first / "tokenizer", "--out", tmp_path, "--num", 1, "--num-steps", 3)
    for name in ("0_0.png", "1_0.png"):
        assert_same_picture(tmp_path / name, first / "samples" / name)


@pytest.mark.parametrize("kind", ["mot", "wan"])
def test_a_text_model_resumes_from_its_cache_without_encoding_again(second, kind, caplog):
    run, cached = second / kind / "run", contents(second / "cache")
    moved = {"job.path_local": run, "data.path": "data", "data.cache": "cache", "tokenizer.path": "base"}
    moved |= {"model.pretrained": "base"} if kind == "wan" else {}
    with caplog.at_level(logging.INFO, "halation"):
        halation.train(
            run / "config.yaml", [*(f"{key}={second / to}" for key, to in moved.items()), "trainer.max_iter=6"]
        )
    assert_goes_on_as_released(run)
    assert "4 files reused, 0 encoded" in caplog.text and contents(second / "cache") == cached
    assert kind == "mot" or "5 reused, 0 made" in caplog.text


@pytest.mark.parametrize("source", ["run", "export"])
@pytest.mark.parametrize("kind", ["mot", "wan"])
def test_a_text_model_and_its_export_give_the_same_sample(second, kind, source, tmp_path):
    moved = {"wan": ["--base", second / "base"], "mot": ["--tokenizer", second / "base"] * (source == "run")}[kind]
    request = ["--prompt", "A long clip", "--frames", 1, "--num-steps", 3]
    invoke("sample", second / kind / source, *moved, *request, "--out", tmp_path)
    assert_same_picture(tmp_path / "0.png", second / kind / "sample/0.png")
