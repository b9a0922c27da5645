"""Resuming from what is on disk."""

import json
import shutil

import pytest
from builders import assert_same_run, contents, metric, saved_steps, write_class_folders
from media.samples import cut
from oracles import diffusers_vae

import halation
from halation import HalationError
from halation.callbacks import Callback


def test_a_finished_run_extends_exactly_and_may_move(train, finished_run, pictures, tmp_path):
    moved = train("trainer.max_iter=6").rename(tmp_path / "moved")
    copy = shutil.copytree(pictures, tmp_path / "copy")
    train(f"data.path={copy}", "model.activation_checkpointing.mode=full", run=moved)
    assert_same_run(moved, finished_run)


def test_a_run_of_no_steps_saves_its_initial_weights(train, finished_run):
    assert saved_steps(train("trainer.max_iter=0")) == [0]
    assert_same_run(train(), finished_run)


def test_a_run_with_nothing_left_to_do_is_left_alone(train, caplog):
    before = contents(run := train("trainer.max_iter=3"))
    train("trainer.max_iter=2")
    assert contents(run) == before and "already at step 3" in caplog.text


def test_each_value_appears_once_after_a_torn_line(train, run, finished_run):
    class Greeter(Callback):
        def on_train_start(self, model, iteration):
            self.trainer.log({"hello": 1})

    train("trainer.max_iter=8")
    for _ in range(2):
        shutil.rmtree(run / f"checkpoints/step_{saved_steps(run)[-1]:09d}")
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 9, "ti')
        train("trainer.max_iter=9", callbacks=[Greeter()])
    assert metric(run, "hello") == {6: 1}
    assert_same_run(train(), finished_run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.depth=3", "model.depth: was 2, is now 3"),
        ("model.num_heads=4", "model.num_heads: was 2, is now 4"),
        ("data.size=48x32", "data.size: was 32x32, is now 48x32"),
        ("data.global_batch_size=4", "data.global_batch_size: was 8, is now 4"),
        ("job.seed=1", "job.seed: was 0"),
        ("ema.enabled=false", "ema.enabled: was True"),
        ("data.path={tmp}/renamed", r"classes\): gained \['dog'\], lost \['cat'\]"),
        ("data.path={tmp}/grown", r"samples\): was 42, is now 45"),
        ("tokenizer.path={tmp}/tokenizer", r"tokenizer.path \(weights\)"),
    ],
)
def test_a_changed_run_is_refused_and_untouched(train, run, finished_run, tmp_path, change, message):
    write_class_folders(tmp_path / "renamed", ("ant", "bee", "dog"))
    write_class_folders(tmp_path / "grown", each=15)
    diffusers_vae("2.1", width=4).save_pretrained(tmp_path / "tokenizer")
    before = contents(shutil.copytree(finished_run, run))
    with pytest.raises(HalationError, match=message):
        train("trainer.max_iter=20", change.format(tmp=tmp_path))
    assert contents(run) == before


@pytest.mark.parametrize("name", ["checkpoint.json", "ema.safetensors"])
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(train, run, finished_run, caplog, name):
    cut(shutil.copytree(finished_run, run) / "checkpoints/step_000000012" / name, 0.9)
    assert_same_run(train(), finished_run)
    assert f"step_000000012/{name}" in caplog.text
    assert (run / "checkpoints/step_000000012.damaged" / name).exists()


def test_a_changed_digit_in_the_manifest_is_damage(train, run, finished_run, caplog):
    path = shutil.copytree(finished_run, run) / "checkpoints/step_000000012/checkpoint.json"
    path.write_text(path.read_text().replace('"skipped_steps": 0', '"skipped_steps": 8'))
    assert_same_run(train(), finished_run)
    assert "checkpoint.json is not whole" in caplog.text


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_afresh(train, run, finished_run):
    for weights in shutil.copytree(finished_run, run).glob("checkpoints/*/model.safetensors"):
        weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    with pytest.raises(HalationError, match=r"every checkpoint in .* is damaged"):
        train()


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step_000000012/checkpoint.json"])
def test_a_later_format_is_refused(train, run, finished_run, name):
    path = shutil.copytree(finished_run, run) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(HalationError, match="format version 3"):
        train("trainer.max_iter=20")


def test_a_users_own_config_in_the_folder_is_kept(train, run):
    run.mkdir()
    (run / "config.yaml").write_text("# my notes")
    train("trainer.max_iter=1")
    assert (run / "config.original.yaml").read_text() == "# my notes"


def test_the_config_of_a_moved_run_does_not_start_it_afresh(train, run, tmp_path):
    moved = train("trainer.max_iter=1").rename(tmp_path / "moved")
    with pytest.raises(HalationError, match=f"add job.path_local={moved}"):
        halation.train(moved / "config.yaml")
    assert not run.exists()


def test_the_metrics_of_an_attempt_that_never_saved_are_kept(train, run):
    before = (train("trainer.max_iter=2") / "metrics.jsonl").read_text()
    shutil.rmtree(run / "checkpoints")
    assert list(metric(train("trainer.max_iter=1"), "train/loss")) == [1]
    assert (run / "metrics.unsaved.jsonl").read_text() == before


def test_a_run_inside_its_data_resumes(train, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    for max_iter in (1, 2):
        run = train(
            f"data.path={data}",
            f"trainer.max_iter={max_iter}",
            "callbacks.dit_image_sample={every_n: 1, num_steps: 1}",
            run=data / "run",
        )
    assert saved_steps(run) == [1, 2]


def test_checkpoint_files_are_as_readable_as_the_rest(finished_run):
    assert {path.stat().st_mode for path in finished_run.glob("checkpoints/*/*")} == {
        (finished_run / "config.yaml").stat().st_mode
    }
