"""A second SIGTERM or Ctrl-C ends the process, whatever its main thread is doing."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress

STOPS = (signal.SIGINT, signal.SIGTERM)

_UNWINDING_S = 2  # that the process then has to remove its scratch files and end by itself


def _echo_seconds() -> float:
    """One request to stop may arrive twice within this time: a launcher passes on what the whole group has had."""
    return 2.0 if "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_JOB_ID" in os.environ else 0.05


def end_on_second_signal() -> None:
    """Python runs a handler only between two calls into C, but it writes to this pipe as soon as a signal arrives."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_watch, args=(reading,), daemon=True).start()


def _watch(pipe: int) -> None:
    stops = (number for number in iter(lambda: os.read(pipe, 1)[0], None) if number in STOPS)
    next(stops)
    echoes_until = time.monotonic() + _echo_seconds()
    second = next(number for number in stops if time.monotonic() > echoes_until)
    time.sleep(_UNWINDING_S)
    for worker in multiprocessing.active_children():  # Loader workers ignore these signals.
        with suppress(OSError, ValueError):
            worker.kill()
    os.write(2, b"Stopped at once, by a second signal.\n")
    os._exit(128 + second)
