"""A second SIGTERM or Ctrl-C ends the process, even while its main thread waits in a collective or a kernel."""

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
    return 0.5 if "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_JOB_ID" in os.environ else 0.05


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
    (timer := threading.Timer(_UNWINDING_S, _end, [128 + second])).daemon = True
    timer.start()
    with suppress(OSError):  # The first Ctrl-C may have ended the reader of this pipe.
        os.write(2, b"Stopping at once, on a second signal.\n")


def _end(status: int) -> None:
    try:
        for worker in multiprocessing.active_children():  # Loader workers ignore these signals.
            worker.kill()
    finally:
        os._exit(status)
