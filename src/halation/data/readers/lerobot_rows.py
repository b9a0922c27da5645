"""Read the actions and the state of a LeRobot dataset's episodes from its Parquet files."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halation.data.readers.columns import listed, whole_number
from halation.data.readers.lerobot_meta import EpisodeEntry, Meta
from halation.data.readers.parquet import open_parquet
from halation.data.readers.robot_config import Columns, RobotConfig
from halation.data.records import LAST, Listing, Unusable
from halation.errors import HalationError

INDEXES = ["episode_index", "frame_index"]

_TASK = "task_index"


class Rows(NamedTuple):
    actions: np.ndarray  # float32 [frames, D]
    state: np.ndarray  # float32 [frames, S]
    rows: np.ndarray  # [frames]: the place of each in its file
    tasks: set[int | None]


def read_steps(meta: Meta, robot: RobotConfig, listing: Listing) -> tuple[dict[int, Rows], Columns]:
    """Return each episode's rows by its number, and the names of the values."""
    columns = robot.actions + robot.state
    by_file: dict[Path, list[EpisodeEntry]] = defaultdict(list)
    for entry in meta.episodes:
        by_file[meta.data_file(entry)].append(entry)
    steps = {}
    widths: list[int] = []
    for path, entries in by_file.items():
        try:
            file = _RowFile(path, robot, entries[0].number)
        except Unusable as fault:
            for entry in entries:
                listing.skip(path, f"episode {entry.number} is lost: this file {fault}")
            continue
        if widths and file.widths != widths:
            raise HalationError(
                f"{path} (episode {entries[0].number}) has {file.widths} values in the columns {columns}, "
                f"but earlier episodes have {widths}; a dataset must be of one robot"
            )
        widths = file.widths
        for entry in entries:
            name = f"episode {entry.number}"
            try:
                steps[entry.number] = file.steps(entry.number)
                if entry.length not in (None, rows := len(steps[entry.number].rows)):
                    listing.notice(path, f"holds {rows} frames of {name}, though the list in meta/ says {entry.length}")
            except Unusable as fault:
                listing.skip(path, f"{name} {fault}")
    stored = ((column, column.removeprefix(LAST), width) for column, width in zip(columns, widths, strict=False))
    return steps, {
        column: [column.removesuffix(own) + name for name in meta.value_names(own, width)]
        for column, own, width in stored
    }


class _RowFile:
    def __init__(self, path: Path, robot: RobotConfig, first_episode: int) -> None:
        self._path, self._columns = path, (columns := robot.actions + [name.removeprefix(LAST) for name in robot.state])
        keys = dict.fromkeys(robot.state, "data.robot.state") | dict.fromkeys(robot.actions, "data.robot.actions")
        where = f"{path} (episode {first_episode})"
        with open_parquet(path) as file:
            names = file.schema_arrow.names
            if missing := [column for column in columns if column not in names]:
                raise HalationError(
                    f"{where} has no column {missing[0]}; set {keys[missing[0]]} to some of {listed(names)}"
                )
            if missing := [column for column in INDEXES if column not in names]:
                raise Unusable(f"has no column {missing[0]}")
            table = file.read(list(dict.fromkeys(INDEXES + columns + [_TASK] * (_TASK in names))))
        if not len(table):
            raise Unusable("has no rows")
        episodes, frames = (table[name].to_numpy() for name in INDEXES)
        if episodes.dtype.kind not in "iu" or frames.dtype.kind not in "iu":
            raise Unusable(f"has an {' or a '.join(INDEXES)} that is not a whole number")
        parts = [_as_matrix(table[name].combine_chunks(), episodes, frames, name, path, keys[name]) for name in columns]
        order = np.lexsort((frames, episodes))
        joined = np.hstack([np.empty((len(table), 0), np.float32), *parts])
        self.widths = [part.shape[1] for part in parts]
        self._action_width = sum(self.widths[: len(robot.actions)])
        self._episodes, self._frames, self._values = episodes[order], frames[order], joined[order]
        self._rows, self._tasks = order, table[_TASK].to_numpy()[order] if _TASK in names else np.empty(0)

    def steps(self, episode: int) -> Rows:
        rows = slice(*np.searchsorted(self._episodes, [episode, episode + 1]))
        frames, values = self._frames[rows], self._values[rows]
        if not len(frames):
            raise Unusable("has no rows in this file")
        if len(gaps := np.flatnonzero(frames != np.arange(len(frames)))):
            raise Unusable(
                f"has frame {frames[gaps[0]]} where {gaps[0]} is due, so its actions would not fit its video"
            )
        if len(faults := np.argwhere(~np.isfinite(values))):
            frame, place = faults[0]
            column = np.repeat(self._columns, self.widths)[place]
            kind = "action" if place < self._action_width else "state"
            raise HalationError(
                f"episode {episode}, frame {frame} in {self._path} has a non-finite {kind}, {values[frame, place]}, "
                f"in the column {column}; mend it, or take the episode out of the list in meta/"
            )
        actions, state = np.hsplit(values, [self._action_width])
        return Rows(actions, state, self._rows[rows], set(map(whole_number, self._tasks[rows].tolist())))


def _as_matrix(values: Any, episodes: np.ndarray, frames: np.ndarray, column: str, path: Path, key: str) -> np.ndarray:
    """Convert an Arrow array of numbers, or of lists of them, to float32 [rows, width]. A null becomes NaN."""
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
        raise HalationError(f"the column {column} of {path} holds {values.type}, not numbers; see {key}")
    with np.errstate(over="ignore"):  # The infinity is reported with its frame.
        return values.to_numpy(zero_copy_only=False).astype(np.float32).reshape(len(frames), -1)
