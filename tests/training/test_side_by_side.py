"""Commands beside a live run or beside one another, and what a killed one leaves behind."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from builders import assert_same_run, invoke, run_halation, saved_steps, start_halation

import halation
from halation import HalationError
from halation.run.saved import open_saved

# The command line, which stops itself just before it first renames a scratch file whose name has the given part.
PAUSING = """
import os, signal, sys, halation.cli
parts = [sys.argv.pop(1)]
def audit(event, given):
    if event == "os.rename" and parts and parts[0] in str(given[0]) and parts.pop():
        os.kill(os.getpid(), signal.SIGSTOP)
sys.addaudithook(audit)
halation.cli.main()
"""


@pytest.fixture
def paused():
    started = []

    def start(part, *arguments):
        started.append(process := subprocess.Popen([sys.executable, "-c", PAUSING, part, *map(str, arguments)]))
        while process.poll() is None and ") T " not in Path(f"/proc/{process.pid}/stat").read_text():
            time.sleep(0.05)
        assert process.poll() is None
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_sample_export_and_eval_work_beside_a_run_that_prunes_their_checkpoint(config_path, run, tmp_path):
    keys = ["trainer.save_iter=2", "trainer.keep_last=1", "trainer.max_iter=999999", "trainer.validation_iter=0"]
    with start_halation("train", config_path, f"job.path_local={run}", *keys, "trainer.logging_iter=1000") as process:
        try:
            assert any(line.startswith("Saved step") for line in process.stderr)
            chosen = open_saved(run)
            assert any(chosen.step not in saved_steps(run) for _ in process.stderr)
            assert chosen.load() and chosen.fingerprint()
            for number in range(3):
                invoke("sample", run, "--out", tmp_path / str(number), "--num", 1, "--num-steps", 1)
                invoke("export", run, "--out", tmp_path / f"export{number}")
            assert json.loads(invoke("eval", run, "--no-frechet", "--num", 2, "--json"))["step"] > chosen.step
            assert len({open_saved(run).step for _ in range(100)}) > 1
            assert process.poll() is None
        finally:
            process.kill()


@pytest.mark.parametrize("line", ["42", "null", '{"loss": 1}', '{"step": "3"}', "[" * 100_000], ids=lambda x: x[:12])
def test_an_odd_line_of_metrics_is_dropped_with_a_notice(train, run, finished_run, caplog, line):
    with (train("trainer.max_iter=9") / "metrics.jsonl").open("a") as file:
        print(line, file=file)
    assert_same_run(train(), finished_run)
    assert f"metrics.jsonl had lines that are no rows of metrics, which are dropped: '{line[:12]}" in caplog.text


def test_a_damaged_record_is_named_and_its_remedy_loses_nothing(config_path, train, run, finished_run):
    (record := train("trainer.max_iter=9") / "run.json").write_text('{"format_version": 1}')
    result = run_halation("train", config_path, f"job.path_local={run}")
    assert result.returncode == 2 and f"{record} is damaged, as it has no id; restore it" in result.stderr
    record.write_text(re.search(r"replace its text with (\{.*\})", result.stderr)[1])
    assert_same_run(train(), finished_run)


@pytest.mark.parametrize("content", ["", "42", "{}", '{"format_version": "1"}'])
def test_any_other_file_of_a_run_may_be_damaged_too(train, run, tmp_path, content):
    keys = [
        "trainer.validation_iter=0",
        f"data.cache={run / 'cache'}",
        "callbacks.dit_image_sample={every_n: 2, num_steps: 1}",
    ]
    train(*keys, "trainer.max_iter=4")
    names = ["scan.jsonl", "index.bin", "config.yaml", "sample_captions.jsonl", "cache/halation_cache.json", "run.json"]
    for name in (*names, "checkpoints/step_000000004/checkpoint.json"):
        assert (run / name).exists()
        (run / name).write_text(content)
    with pytest.raises(HalationError, match=r"run\.json.*; restore it"):
        train(*keys, "trainer.max_iter=5")
    (run / "run.json").unlink()
    assert saved_steps(train(*keys, "trainer.max_iter=5")) == [3, 5]


@pytest.mark.parametrize(
    "change", [{"identity": {}}, {"cfg_scale": "x"}, {"data": {"size": [32, 32], "class_names": None}}]
)
def test_a_damaged_record_of_an_export_is_named(finished_run, tmp_path, change):
    invoke("export", finished_run, "--out", tmp_path / "out")
    record = tmp_path / "out/halation.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(HalationError, match=r"halation\.json is damaged.*export the run again"):
        halation.load(record.parent)


def test_a_reader_leaves_the_optimizer_unmapped_and_holds_no_descriptors(train):
    finished = train("trainer.max_iter=1")
    before, saved = len([*Path("/proc/self/fd").iterdir()]), open_saved(finished)
    mapped = re.findall(rf"{re.escape(str(finished))}/checkpoints/.*/(\w+)", Path("/proc/self/maps").read_text())
    assert (set(mapped), saved.step) == ({"model", "ema"}, 1) and len([*Path("/proc/self/fd").iterdir()]) <= before


def test_the_second_of_two_exports_to_one_folder_is_refused(finished_run, paused, tmp_path):
    first = paused(".out.partial", "export", finished_run, "--out", out := tmp_path / "out")
    with pytest.raises(HalationError, match=f"another process is writing {out}"):
        invoke("export", finished_run, "--out", out)
    first.send_signal(signal.SIGCONT)
    assert first.wait(120) == 0 and halation.load(out).step == 12
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_fill_removes_a_killed_writers_scratch_files_and_not_a_live_ones(config_path, train, paused, tmp_path):
    keys = [f"data.cache={(cache := tmp_path / 'cache')}", "trainer.max_iter=1"]
    writer = paused(".safetensors.", "train", config_path, f"job.path_local={tmp_path / 'other'}", *keys)
    assert (scratch := sorted(cache.glob(".*")))
    shutil.rmtree(train(*keys))
    assert sorted(cache.glob(".*")) == scratch
    writer.kill()
    writer.wait()
    (elsewhere := cache / f".a.safetensors.{'0' * 32}.{'f' * 8}.partial").touch()  # Another host may be writing it.
    train(*keys)
    assert list(cache.glob(".*")) == [elsewhere]


@pytest.mark.parametrize("names", [("SIGTERM", "SIGTERM"), ("SIGINT", "SIGINT")], ids=str)
def test_a_second_signal_ends_a_run_that_is_stuck(config_path, train, run, finished_run, names):
    keys = [f"job.path_local={run}", "data.num_workers=1", "callbacks.stuck={_target_: faults.Stuck, step: 5}"]
    process = start_halation("train", config_path, *keys)
    try:
        assert process.stdout.readline() == "stuck\n"
        if names[0] == "SIGINT":  # In a pipeline, the first Ctrl-C also ends the reader.
            process.stderr.close()
        for name in names:
            time.sleep(0.5)
            assert process.poll() is None
            process.send_signal(signal.Signals[name])
        process.wait(60)
        assert process.stdout.read() == ""  # It ends only when the loader's worker has gone too.
    finally:
        process.kill()
    assert (process.returncode, saved_steps(run)) == (128 + signal.Signals[names[1]], [3])
    assert_same_run(train(), finished_run)
