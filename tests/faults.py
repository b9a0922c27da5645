"""Callbacks that make things go wrong at a chosen moment."""

import hashlib
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from halation.callbacks import Callback


class Signal(Callback):
    """Signal the whole process group in mid-step, as a terminal or a scheduler does."""

    def __init__(self, name, step):
        self.number, self.step = signal.Signals[name], step

    def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration + 1 == self.step:
            os.killpg(0, self.number)


class KillOnEvent(Callback):
    """SIGKILL this process alone, just before a file operation that Python audits."""

    def __init__(self, event, path):
        self.event, self.path = event, path

    def on_train_start(self, model, iteration):
        def audit(event, arguments):
            if event == self.event and str(arguments[0]).endswith(self.path):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(audit)


class LimitFileSize(Callback):
    """From `step` on, the system refuses large writes part of the way through, as it does on a full disk."""

    def __init__(self, step):
        self.step = step

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


class WaitForFile(Callback):
    def __init__(self, path):
        self.path = Path(path)

    def on_train_start(self, model, iteration):
        print("waiting", flush=True)
        while not self.path.exists():
            time.sleep(0.05)


class PoisonPixels(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_training_step_start(self, model, data_batch, iteration):
        if iteration + 1 in self.steps:
            data_batch["pixels"][0, 0, 0, 0, 0] = float("nan")


class SignalDuringHelper(Signal):
    """The signal also ends a helper process that the step is waiting for, as it would a compiler."""

    def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration + 1 == self.step:
            subprocess.run([sys.executable, "-c", f"import os; os.killpg(0, {int(self.number)})"], check=True)


class KillWorker(Callback):
    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration == 2:
            multiprocessing.active_children()[0].kill()


class Once(Callback):
    """On one rank, once, leaving `mark`: a signal or an error in mid-step, or SIGKILL on opening a file."""

    def __init__(self, mark, rank, step=None, signal_name=None, opening=None):
        self.mark, self.rank, self.step, self.signal_name, self.opening = Path(mark), rank, step, signal_name, opening

    def is_due(self):
        if self.trainer.rank != self.rank or self.mark.exists():
            return False
        self.mark.touch()
        return True

    def on_train_start(self, model, iteration):
        def audit(event, arguments):
            if event == "open" and str(arguments[0]).endswith(self.opening) and self.is_due():
                os.kill(os.getpid(), signal.SIGKILL)

        if self.opening:
            sys.addaudithook(audit)

    def on_training_step_start(self, model, data_batch, iteration):
        if iteration + 1 == self.step and self.is_due():
            if not self.signal_name:
                raise OSError(f"a fault of rank {self.rank}")
            os.kill(os.getpid(), signal.Signals[self.signal_name])


class Stuck(Callback):
    """From `step` on, the main thread stays in one call into C, as it does in a collective or a large product."""

    def __init__(self, step):
        self.step = step

    def on_training_step_start(self, model, data_batch, iteration):
        if iteration + 1 == self.step:
            print("stuck", flush=True)
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
