"""Timing several forms of the same work in turns, so that a machine whose speed drifts treats them alike.

Each form has a process of its own, with its own allocator, compiled graphs and settings. All warm up together, and
then one runs at a time while the others sleep.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from timing import ON_GPU
from turns import OUT_OF_MEMORY, Result, take_part

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

# Forking saves each form its imports, but CUDA does not survive it.
_PROCESSES = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
_PRELOADED = ["diffusers.models.autoencoders", "diffusers.pipelines.wan.pipeline_wan", "halation.jobs.train", "peft"]
_BEGAN = time.perf_counter()


class Entry(NamedTuple):
    work: str  # Entries with the same work race one another.
    form: str
    run: Callable  # Takes a `Turns`, and may give a dict of facts. It must survive pickling.
    tunes: bool = False  # Its first call times things, which on a CPU a neighbour's compiler would disturb.


def race(entries, schedule, resting_gib=2, working_gib=8):
    """Gives each work with its forms' results, as soon as they are all in.

    On a GPU, as many forms are alive at once as fit: each holds about `resting_gib`, and one `working_gib` more.
    """
    counts, results = Counter(entry.work for entry in entries), defaultdict(dict)
    at_once = width = max(counts.values())
    if ON_GPU:
        torch.cuda.empty_cache()
        room = min(int((torch.cuda.mem_get_info()[0] / 2**30 - working_gib) / resting_gib), max(CORES, width))
        at_once = room // width * width or max(room, 1)
    heats = [entries[start : start + at_once] for start in range(0, len(entries), at_once)]
    while heats:
        heat = heats.pop(0)
        for entry, result in _run_heat(heat, schedule):
            if result.failure == OUT_OF_MEMORY and len(heat) > 1:
                heats.insert(0, [entry])  # Alone it may fit.
                continue
            results[entry.work][entry.form] = result
            if len(found := results[entry.work]) == counts[entry.work]:
                yield entry.work, {each.form: found[each.form] for each in entries if each.work == entry.work}


def _run_heat(entries, schedule):
    _PROCESSES.set_forkserver_preload(_PRELOADED)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(max(CORES // 4, 1), 4)))  # for each form
    with tempfile.TemporaryDirectory() as folder:
        runners = [_Runner(entry, schedule, Path(folder, "device")) for entry in entries]
        pool = ThreadPoolExecutor(len(runners) if ON_GPU else CORES)
        try:
            list(pool.map(_Runner.warm_up, [runner for runner in runners if ON_GPU or not runner.entry.tunes]))
            for runner in runners:
                runner.warm_up()
            for work in dict.fromkeys(entry.work for entry in entries):
                rivals = [runner for runner in runners if runner.entry.work == work]
                for runner in rivals * schedule.rounds:
                    runner.take_turn()
                yield from ((runner.entry, runner.result) for runner in rivals)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for runner in runners:
                runner.stop()


class _Runner:
    def __init__(self, entry, schedule, lock_path):
        self.entry, self.result = entry, None
        self._pipe, self._theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=take_part, args=(entry, schedule, self._theirs, lock_path))

    def warm_up(self):
        if self._process.pid is None:
            self._process.start()
            self._theirs.close()  # or its death would not end the pipe
            self._listen()
            self._tell(self.result.failure or "done" if self.result else "warm")

    def take_turn(self):
        if self.result is None:
            self._pipe.send(None)
            self._listen()
            if self.result:
                self._tell(self.result.failure or f"{min(self.result.seconds):.3f} s at best")
                if free := self.result.facts.get("free_but_for_context"):
                    # The others sleep, so what its end has freed beyond its allocator's memory was its context.
                    self.result.facts["context"] = max(torch.cuda.mem_get_info()[0] - free, 0)

    def stop(self):
        if self._process.pid is not None:
            self._process.kill()  # Its own exit takes seconds.
            self._process.join()

    def _listen(self):
        try:
            self.result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            self.result = Result([], {}, f"its process ended with status {self._process.exitcode}")
        if self.result:
            self.stop()

    def _tell(self, news):
        sys.stderr.write(f"[{time.perf_counter() - _BEGAN:4.0f} s] {self.entry.work}, {self.entry.form}: {news}\n")
