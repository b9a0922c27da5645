"""The lines of `metrics.jsonl`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Return None for a line that is not an object with a step."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int and 0 <= row["step"] < 2**53 else None


def read_rows(path: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Yield each line that is not blank, and its row."""
    if path.exists():
        with path.open("rb") as file:
            yield from ((line, parse_row(line)) for line in map(bytes.strip, file) if line)


def has_logged(path: Path, step: int, key: str) -> bool:
    return any(row and row["step"] == step and key in row for _, row in read_rows(path))
