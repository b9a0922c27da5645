"""The actions in one of a LeRobot dataset's Parquet files."""

from pathlib import Path
from typing import Any

import numpy as np

from halation.data.readers.columns import listed
from halation.data.readers.parquet import open_parquet
from halation.data.readers.text import Unusable
from halation.errors import HalationError

_INDEXES = ["episode_index", "frame_index"]


class ActionFile:
    def __init__(self, path: Path, columns: list[str], first_episode: int) -> None:
        self._path, self._columns = path, columns
        where = f"{path} (episode {first_episode})"
        with open_parquet(path) as file:
            names = file.schema_arrow.names
            if missing := [column for column in columns if column not in names]:
                raise HalationError(
                    f"{where} has no column {missing[0]}; set data.robot.actions to some of {listed(names)}"
                )
            if missing := [column for column in _INDEXES if column not in names]:
                raise Unusable(f"has no column {missing[0]}")
            table = file.read(list(dict.fromkeys(_INDEXES + columns)))
        if not len(table):
            raise Unusable("has no rows")
        episodes, frames = (table[name].to_numpy() for name in _INDEXES)
        if episodes.dtype.kind not in "iu" or frames.dtype.kind not in "iu":
            raise Unusable(f"has an {' or a '.join(_INDEXES)} that is not a whole number")
        parts = [_as_matrix(table[name].combine_chunks(), episodes, frames, name, path) for name in columns]
        order = np.lexsort((frames, episodes))
        joined = np.hstack([np.empty((len(table), 0), np.float32), *parts])
        self.widths = [part.shape[1] for part in parts]
        self._episodes, self._frames, self._actions = episodes[order], frames[order], joined[order]

    def actions(self, episode: int) -> np.ndarray:
        """float32 [frames, D]."""
        rows = slice(*np.searchsorted(self._episodes, [episode, episode + 1]))
        frames, actions = self._frames[rows], self._actions[rows]
        if not len(frames):
            raise Unusable("has no rows in this file")
        if len(gaps := np.flatnonzero(frames != np.arange(len(frames)))):
            raise Unusable(
                f"has frame {frames[gaps[0]]} where {gaps[0]} is due, so its actions would not fit its video"
            )
        if len(faults := np.argwhere(~np.isfinite(actions))):
            frame, place = faults[0]
            column = np.repeat(self._columns, self.widths)[place]
            raise HalationError(
                f"episode {episode}, frame {frame} in {self._path} has a non-finite action, {actions[frame, place]}, "
                f"in the column {column}; mend it, or take the episode out of the list in meta/"
            )
        return actions


def _as_matrix(values: Any, episodes: np.ndarray, frames: np.ndarray, column: str, path: Path) -> np.ndarray:
    """An Arrow array of numbers, or of lists of numbers, as float32 [rows, width]. A null number is NaN."""
    from pyarrow import types

    values = getattr(values, "storage", values)  # An array with a shape is stored as lists.
    while types.is_list(values.type) or types.is_large_list(values.type) or types.is_fixed_size_list(values.type):
        lengths = values.value_lengths().fill_null(0).to_numpy()
        usual = np.bincount(lengths).argmax()
        if len(odd := np.flatnonzero((lengths != usual) | (lengths == 0))):
            row = odd[0] * len(frames) // len(lengths)
            raise HalationError(
                f"episode {episodes[row]}, frame {frames[row]} in {path} has {lengths[odd[0]]} values in the column "
                f"{column}; every frame needs the same number, and at least one"
            )
        values = values.flatten()
    if not (types.is_floating(values.type) or types.is_integer(values.type) or types.is_boolean(values.type)):
        raise HalationError(f"the column {column} of {path} holds {values.type}, not numbers; see data.robot.actions")
    with np.errstate(over="ignore"):  # The infinity is reported with its frame.
        return values.to_numpy(zero_copy_only=False).astype(np.float32).reshape(len(frames), -1)
