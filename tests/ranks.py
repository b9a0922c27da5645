"""Running a function on several real processes, joined in a Gloo group on loopback."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import torch
import torch.distributed as dist


def run_on_ranks(size, function, *arguments, timeout_s=600):
    """Each rank's `function(*arguments)`, in the order of the ranks. `function` stands at the top level of its file.

    When a rank fails or time runs out, all are ended and the test fails with what they printed.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function.__code__.co_filename, function.__name__, arguments)))
        processes = [_start(folder, rank, size) for rank in range(size)]
        try:
            codes = _wait(processes, time.monotonic() + timeout_s)
        finally:
            for process in processes:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if codes != [0] * size:
            outputs = (f"--- rank {rank}\n{(folder / f'output{rank}').read_text()[-4000:]}" for rank in range(size))
            outcome = f"ended with {codes}" if any(codes) else f"did not end within {timeout_s} s"
            raise AssertionError("\n".join([f"The ranks {outcome}.", *outputs]))
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(size)]


def _start(folder, rank, size):
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, __file__, str(folder), str(rank), str(size)]
    with (folder / f"output{rank}").open("w") as output:
        return subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)


def _wait(processes, deadline):
    """The exit codes, with None for the ranks that still run at the first failure or the deadline."""
    while None in (codes := [process.poll() for process in processes]) and not any(codes):
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return codes


def _serve(folder, rank, size):
    path, name, arguments = pickle.loads((folder / "call").read_bytes())
    spec = spec_from_file_location("rank_under_test", path)  # pytest's name for the module cannot be imported
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    (folder / f"result{rank}").write_bytes(pickle.dumps(getattr(module, name)(*arguments)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
