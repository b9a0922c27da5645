"""Real processes, killed, signalled and starved of disk."""

import os
import random
import signal
import threading
import time

import pytest
from builders import assert_same_run, metric, run_halation, saved_steps, start_halation

from halation import HalationError
from halation.data.loading import Loader

SAMPLING = "callbacks.dit_image_sample={every_n: 2, num_steps: 2}"


@pytest.fixture
def command(config_path, run):
    return ["train", config_path, f"job.path_local={run}"]


def fault(kind, **arguments):
    return [
        f"callbacks.fault._target_=faults.{kind}",
        *(f"callbacks.fault.{key}={value}" for key, value in arguments.items()),
    ]


@pytest.mark.parametrize(
    ("event", "path", "left", "options"),
    [
        ("os.mkdir", ".step_000000003.partial", [], []),
        ("open", ".step_000000006.partial/checkpoint.json", [3], ["data.num_workers=2"]),
        ("os.rename", ".step_000000009.partial", [3, 6], [SAMPLING]),
        ("os.rename", "step_000000003", [3, 6, 9, 12], []),
        ("os.rename", ".ema_000000008.png.partial", [3, 6], ["data.num_workers=2", SAMPLING]),
    ],
    ids=["before any save", "in mid-save", "as a save ends", "while pruning", "while sampling"],
)
def test_sigkill_resumes_bit_for_bit(command, train, run, finished_run, event, path, left, options):
    process = start_halation(*command, *options, *fault("KillOnEvent", event=event, path=path))
    assert process.wait(timeout=120) == -signal.SIGKILL
    assert saved_steps(run) == left
    # At once, while the killed run's loader workers are still alive.
    assert_same_run(train(*options), finished_run)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [f"step_{n:09d}" for n in (6, 9, 12)]
    process.communicate(timeout=60)  # returns when the last of those workers has gone


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["data.num_workers=2", SAMPLING]])
def test_sigkill_at_random_moments(command, train, tmp_path, options):
    longer = ["trainer.max_iter=200", "trainer.save_iter=1"]
    delays = random.Random(0)
    for _ in range(8):
        process = start_halation(*command, *longer, *options)
        assert any(line.startswith("step ") for line in process.stderr)
        time.sleep(delays.uniform(0, 0.15))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert_same_run(train(*longer, *options), train(*longer, run=tmp_path / "uninterrupted"))


@pytest.mark.parametrize(
    ("kind", "name", "step"), [("Signal", "SIGTERM", 5), ("Signal", "SIGINT", 5), ("SignalDuringHelper", "SIGTERM", 6)]
)
def test_a_signal_saves_the_last_whole_step(command, train, run, finished_run, kind, name, step):
    result = run_halation(*command, "data.num_workers=2", *fault(kind, name=name, step=step), start_new_session=True)
    assert result.returncode == 128 + signal.Signals[name]
    assert "step 5 saved" in result.stderr and "Traceback" not in result.stderr
    assert saved_steps(run) == [3, 5]
    assert_same_run(train(), finished_run)


def test_a_dead_loader_worker_ends_the_run(command):
    result = run_halation(*command, "data.num_workers=2", "trainer.max_iter=9999", *fault("KillWorker"))
    assert result.returncode == 2 and "lower data.num_workers" in result.stderr


def test_a_worker_that_dies_while_its_batch_is_on_the_way_is_named_too(train, monkeypatch):
    """Its connection breaks a moment before the system reports its death."""

    class CutOff:
        def __reduce__(self):
            return exec, ("raise ConnectionResetError",)

    def hand_over_and_die(loader, job):
        threading.Timer(0.3, os._exit, (0,)).start()  # With any other status, PyTorch's own handler may speak first.
        return CutOff()

    monkeypatch.setattr(Loader, "__getitem__", hand_over_and_die)
    with pytest.raises(HalationError, match=r"lower data\.num_workers"):
        train("data.num_workers=1")


def test_a_failed_write_leaves_the_last_checkpoint_usable(command, train, run, finished_run):
    result = run_halation(*command, "trainer.keep_last=1", *fault("LimitFileSize", step=7))
    assert result.returncode == 2 and "cannot write" in result.stderr and "step_000000009" in result.stderr
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_000000006"]
    assert_same_run(train(), finished_run)


@pytest.mark.parametrize("background", [False, True])
def test_a_preview_that_fails_on_a_save_step_leaves_that_steps_checkpoint(train, run, finished_run, background):
    options = ["callbacks.dit_image_sample={every_n: 3, num_steps: 2}", f"trainer.save_in_background={background}"]
    run.mkdir()
    (run / "samples").write_text("A file, where the folder belongs.")
    with pytest.raises(HalationError, match="samples"):
        train(*options)
    assert saved_steps(run) == [3]
    (run / "samples").unlink()
    assert_same_run(train(*options), finished_run)


def test_a_second_process_is_turned_away(command, run, finished_run, tmp_path):
    first = start_halation(*command, *fault("WaitForFile", path=tmp_path / "go"))
    try:
        assert first.stdout.readline() == "waiting\n"
        second = run_halation(*command)
    finally:
        (tmp_path / "go").touch()
        first.communicate(timeout=120)
    assert second.returncode == 2 and f"in use by another process ({first.pid} on" in second.stderr
    assert metric(run, "train/loss") == metric(finished_run, "train/loss")
