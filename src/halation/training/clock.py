"""Where a run's wall time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dynamo.utils import counters

from halation.devices import synchronize

PHASES = ("data_wait", "tokenizer", "model", "optimizer", "callbacks", "validation", "saving", "compile", "other")


class Clock:
    """Every second goes to one phase: the innermost that is open, or `compile` if a graph was compiled in it."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steady_seconds = 0.0  # in the work that every step does
        self.steady_compiles = 0  # rises when that work had to wait for the compiler
        self._device = device
        self._open = [("other", True)]
        self._since, self._graphs = time.perf_counter(), _compiled_graphs()

    @contextmanager
    def phase(self, name: str, *, occasional: bool = False) -> Iterator[None]:
        """Time the body. `occasional` work, and all that it contains, stays out of `steady_seconds`."""
        self.update()
        self._open.append((name, self._open[-1][1] and not occasional))
        try:
            yield
        finally:
            self.update()
            self._open.pop()

    def update(self) -> None:
        """Wait for the device, and bring the totals up to now."""
        synchronize(self._device)
        now, graphs = time.perf_counter(), _compiled_graphs()
        name, steady = self._open[-1]
        compiled = graphs != self._graphs
        self.seconds["compile" if compiled else name] += now - self._since
        if steady:
            self.steady_seconds += now - self._since
            self.steady_compiles += compiled
        self._since, self._graphs = now, graphs


def _compiled_graphs() -> int:
    return counters["stats"]["unique_graphs"]
