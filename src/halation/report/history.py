"""A history holds `metrics.jsonl` as curves. Each update reads only the lines that are new."""

from array import array
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np

from halation.training.metric_rows import parse_row

_LARGEST = 1e100  # Larger values are left out, so that sums and axes stay finite.
_IN_EVERY_STEP = ("data_wait", "tokenizer", "model", "optimizer", "other")


class History:
    def __init__(self, path: Path) -> None:
        self.last_step = self.damaged_lines = self._offset = 0
        self.is_cut_off = False
        self.latest: dict[str, float] = {}
        self.phases: dict[str, float] = defaultdict(float)  # Each is in proportion to the time spent in it.
        self._path = path
        self._points: dict[str, array] = defaultdict(lambda: array("d"))  # Steps and values alternate.
        self._recent: deque[tuple[int, float]] = deque(maxlen=200)  # These are the steps and times of the last rows.

    def curve(self, key: str) -> np.ndarray:
        """Return the key's rising steps and its values, in an array of shape [2,N]."""
        points = np.array(self._points[key]).reshape(-1, 2)
        return points[np.argsort(points[:, 0], kind="stable")].T

    def shares_of_peak(self) -> list[str]:
        """Return the keys of HFU and MFU. `mfu/<hardware>` differs from other `mfu/` keys in having an `hfu/` twin."""
        hardware = [key.removeprefix("hfu/") for key in self.latest if key.startswith("hfu/")]
        return [key for name in hardware for key in (f"hfu/{name}", f"mfu/{name}") if key in self.latest]

    def seconds_per_step(self, since: float) -> float | None:
        """Return the pace of the recent rows that were logged after the time `since`, if they span a step."""
        rows = [(step, time) for step, time in self._recent if time >= since]
        return (rows[-1][1] - rows[0][1]) / steps if rows and (steps := rows[-1][0] - rows[0][0]) > 0 else None

    def update(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                row = parse_row(line)
                self.is_cut_off = row is None and not line.endswith(b"\n")
                if self.is_cut_off:  # The rest of it may be on its way.
                    break
                self._offset += len(line)
                if row:
                    self._add(row.pop("step"), row)
                elif line.strip():
                    self.damaged_lines += 1

    def _add(self, step: int, row: dict[str, Any]) -> None:
        self.last_step = max(self.last_step, step)
        values = {key: value for key, value in row.items() if type(value) in (float, int) and abs(value) < _LARGEST}
        for key, value in values.items():
            if key == "time":
                self._recent.append((step, value))
            elif key.startswith("time/"):  # A window's length comes from its steps, since timestamps count pauses.
                in_steps = values.get("mfu/avg_time_per_step_s", 1) * values.get("mfu/steps_in_window", 1)
                share = sum(values.get(f"time/{phase}", 0) for phase in _IN_EVERY_STEP)
                self.phases[key.removeprefix("time/")] += max(value * in_steps / (share if share > 0 else 1), 0)
            else:
                self.latest[key] = value
                self._points[key].extend((step, value))
