"""`metrics.jsonl` as curves. Each update reads only the lines that are new."""

import json
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_LARGEST = 1e100  # so that sums and axes stay finite
_IN_EVERY_STEP = ("data_wait", "tokenizer", "model", "optimizer", "other")


class Curve(NamedTuple):
    steps: np.ndarray  # rising
    values: np.ndarray


class History:
    def __init__(self, path: Path) -> None:
        self.last_step = 0
        self.phases: dict[str, float] = defaultdict(float)  # in proportion to the time spent in each
        self._path, self._offset = path, 0
        self._points: dict[str, array] = defaultdict(lambda: array("d"))  # step, value, step, value, ...
        self._damaged, self._is_cut_off = 0, False

    @property
    def keys(self) -> list[str]:
        return list(self._points)

    @property
    def unreadable_lines(self) -> int:
        return self._damaged + self._is_cut_off

    def curve(self, key: str) -> Curve:
        points = np.array(self._points[key]).reshape(-1, 2)
        return Curve(*points[np.argsort(points[:, 0], kind="stable")].T)

    def latest(self, key: str) -> float | None:
        return self._points[key][-1] if key in self._points else None

    def update(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                row = _parse(line)
                self._is_cut_off = row is None and not line.endswith(b"\n")
                if self._is_cut_off:  # The rest of it may be on its way.
                    break
                self._offset += len(line)
                if row:
                    self._add(row)
                elif line.strip():
                    self._damaged += 1

    def _add(self, row: dict[str, Any]) -> None:
        step = row.pop("step")
        self.last_step = max(self.last_step, step)
        values = {key: value for key, value in row.items() if type(value) in (float, int) and abs(value) < _LARGEST}
        for key, value in values.items():
            if key.startswith("time/"):
                self.phases[key.removeprefix("time/")] += max(value * _window_seconds(values), 0)
            elif key != "time":
                self._points[key].extend((step, value))


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int and 0 <= row["step"] < 2**53 else None


def _window_seconds(values: dict[str, float]) -> float:
    """From the steps' own time and their share of the window. Timestamps would count the pause before a resume."""
    in_steps = values.get("mfu/avg_time_per_step_s", 1) * values.get("mfu/steps_in_window", 1)
    share = sum(values.get(f"time/{phase}", 0) for phase in _IN_EVERY_STEP)
    return in_steps / share if share > 0 else in_steps
