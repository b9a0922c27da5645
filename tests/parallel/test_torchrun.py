"""The command line under torchrun, with ranks that are killed, signalled and made to fail."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from builders import assert_close_losses, invoke, saved_steps
from media.samples import cut

from halation import read_clip

pytestmark = pytest.mark.slow


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start(*arguments, port=None, nodes=1, ranks=2, restarts=0, program=("-m", "halation")):
    """With the flags of docs/many-devices.md."""
    launch = [f"--nnodes={nodes}", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", "--local-addr=127.0.0.1"]
    rendezvous = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port or free_port()}",
        "--rdzv-id=test",
        "--shutdown-timeout=280",
    ]
    env = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launch,
        *rendezvous,
        *program,
        *map(str, arguments),
    ]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def once(name, tmp_path, rank, **fault):
    entry = {"_target_": "faults.Once", "mark": str(tmp_path / name), "rank": rank, **fault}
    return f"callbacks.{name}={json.dumps(entry)}"


def test_two_nodes_recover_from_kills_in_a_step_and_in_a_save(config_path, run, finished_run, tmp_path):
    in_step = once("step", tmp_path, 1, step=5, signal_name="SIGKILL")
    in_save = once("save", tmp_path, 1, opening=".step_000000009.partial/optimizer.00001.safetensors")
    port, arguments = free_port(), ("train", config_path, f"job.path_local={run}", in_step, in_save)
    results = [
        finish(agent) for agent in [start(*arguments, port=port, nodes=2, ranks=1, restarts=4) for _ in range(2)]
    ]
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    assert (tmp_path / "step").exists() and (tmp_path / "save").exists()
    assert "Resuming from step 6" in results[0].stderr + results[1].stderr
    assert_close_losses(run, finished_run, 1e-4)


def test_sigterm_to_one_rank_saves_all_and_a_damaged_shard_is_passed_over(config_path, run, finished_run, tmp_path):
    arguments = (
        "train",
        config_path,
        f"job.path_local={run}",
        once("term", tmp_path, 1, step=5, signal_name="SIGTERM"),
    )
    stopped = finish(start(*arguments))
    assert stopped.returncode and "Stopped, with step 5 saved" in stopped.stderr and saved_steps(run) == [3, 5]
    cut(run / "checkpoints/step_000000005/model.00001.safetensors", 0.9)
    resumed = finish(start(*arguments))
    assert resumed.returncode == 0 and resumed.stdout == f"The run is in {run}\n"
    assert "step_000000005/model.00001.safetensors" in resumed.stderr and "Resuming from step 3" in resumed.stderr
    assert_close_losses(run, finished_run, 1e-4)
    options = ("sample", run, "--num", 1, "--num-steps", 2, "--out")
    sampled = finish(start(*options, tmp_path / "two", program=("-m", "--", "halation")))
    assert sampled.stdout == f"Wrote 3 pictures to {tmp_path}/two\n"
    invoke(*options, tmp_path / "one")
    assert abs(read_clip(tmp_path / "one/2_0.png").astype(int) - read_clip(tmp_path / "two/2_0.png")).max() <= 1


def test_an_error_on_one_rank_ends_the_other_node_with_it(config_path, run, tmp_path):
    port, arguments = free_port(), ("train", config_path, f"job.path_local={run}", once("fail", tmp_path, 1, step=2))
    results = [finish(agent) for agent in [start(*arguments, port=port, nodes=2, ranks=1) for _ in range(2)]]
    assert all(result.returncode and "OSError: a fault of rank 1" in result.stderr for result in results)
    assert sum("error: on rank 1: OSError" in result.stderr for result in results) == 1


def test_heads_that_the_ranks_cannot_share_are_refused(config_path, run):
    overrides = (f"job.path_local={run}", "model.num_heads=1", "parallel.sequence_parallel_size=2")
    refused = finish(start("train", config_path, *overrides))
    assert refused.returncode and "the model's 1 attention heads; use one of 1" in refused.stderr and not run.exists()


def test_a_script_can_train_twice(config_path, run, tmp_path):
    (tmp_path / "twice.py").write_text(
        "import os, sys, time, halation\n"
        "for steps in (1, 2):\n"
        "    halation.train(sys.argv[1], [sys.argv[2], f'trainer.max_iter={steps}'])\n"
        "    time.sleep(1.5 * (os.environ['RANK'] == '0'))\n"
    )
    result = finish(start(config_path, f"job.path_local={run}", program=[tmp_path / "twice.py"]))
    assert result.returncode == 0 and saved_steps(run) == [1, 2]


def test_ranks_share_out_an_encode(clips, tokenizer_path, tmp_path):
    arguments = ("encode", clips, "--tokenizer", tokenizer_path, "--out", tmp_path, "--frames", 9, "--json")
    assert json.loads(finish(start(*arguments)).stdout) == {"encoded": 6, "reused": 0, "skipped": 0}
    assert len(list(tmp_path.glob("*.safetensors"))) == 6
