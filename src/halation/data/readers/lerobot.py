"""Read LeRobot datasets: episodes of one camera's video or pictures, with an action for each frame in Parquet files."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from halation.data.readers.captions import clean_captions
from halation.data.readers.columns import listed, whole_number
from halation.data.readers.lerobot_meta import EpisodeEntry, Meta
from halation.data.readers.parquet import open_parquet
from halation.data.records import Episode, Listing, Reading, Record, Unusable
from halation.errors import HalationError
from halation.limits import MAX_SAMPLES
from halation.media import Source
from halation.sections import Section

_INDEXES = ["episode_index", "frame_index"]
_TASK = "task_index"


class RobotConfig(Section):
    """The `data.robot` section."""

    camera: str | None = None  # by default the first whose videos are on disk
    actions: list[str] = Field(default=["action"])  # columns, joined in this order; none for the video alone
    # cut each episode into samples of about this length
    segment_frames: PositiveInt | None = Field(default=None, le=MAX_SAMPLES)


class _Steps(NamedTuple):
    actions: np.ndarray  # float32 [frames, D]
    rows: np.ndarray  # [frames]: the place of each in its file
    tasks: set[int | None]


def read_lerobot(root: Path, robot: RobotConfig, reading: Reading) -> Listing:
    listing = Listing("LeRobot", reading)
    if reading.caption_column:
        raise HalationError(f"the captions of {root} are its episodes' tasks; remove data.caption_column")
    meta = Meta(root, listing)
    listing.layout += f" {meta.version}"
    if not meta.episodes:
        return listing
    camera = _choose_camera(meta, robot.camera, listing)
    steps, tasks = _read_steps(meta, robot.actions, listing), cache(lambda: meta.tasks(listing))
    sources = _pictures if camera in meta.features_of_type("image") else _videos
    for entry, source, start_s in sources(meta, camera, steps, listing):
        episode = Episode(f"episode {entry.number}", start_s, meta.fps, steps[entry.number].actions)
        try:
            captions = _captions(entry, steps[entry.number], tasks, listing)
            listing.records += [Record(source, captions, part=each) for each in _cut(episode, robot.segment_frames)]
        except Unusable as fault:
            listing.skip(source, f"{episode.name} {fault}")
    return listing


def _videos(
    meta: Meta, camera: str, steps: dict[int, _Steps], _: Listing
) -> Iterator[tuple[EpisodeEntry, Source, float]]:
    """Yield each usable episode with its video, and the time at which it starts there."""
    frames_before: dict[Path, int] = defaultdict(int)  # With no timestamps, a file's episodes follow one another.
    for entry in meta.episodes:
        video, start_s = meta.video_file(entry, camera), meta.start_s(entry, camera)
        start_s = frames_before[video] / meta.fps if start_s is None else start_s
        frames_before[video] += entry.length or (len(steps[entry.number].rows) if entry.number in steps else 0)
        if entry.number in steps:
            yield entry, Source(str(video)), start_s


def _pictures(
    meta: Meta, camera: str, steps: dict[int, _Steps], listing: Listing
) -> Iterator[tuple[EpisodeEntry, Source, float]]:
    for entry in (entry for entry in meta.episodes if entry.number in steps):
        path, rows, name = str(meta.data_file(entry)), steps[entry.number].rows, f"episode {entry.number}"
        if (np.diff(rows) != 1).any():
            listing.skip(path, f"{name} has its pictures out of order; sort the rows by {' and '.join(_INDEXES)}")
        else:
            yield entry, Source(path, f"{camera}/{name}", int(rows[0]), len(rows), camera, meta.fps), 0.0


def _captions(
    entry: EpisodeEntry, steps: _Steps, tasks: Callable[[], dict[int | None, object]], listing: Listing
) -> tuple[str, ...]:
    """An episode's list of tasks may hold tags such as `valid`, which none of its rows names as its task."""
    captions = clean_captions(entry.cells.get("tasks"))
    if len(captions) > 1 and steps.tasks:
        if named := clean_captions([tasks().get(index) for index in steps.tasks]):
            captions = tuple(dict.fromkeys([*(task for task in captions if task in named), *sorted(named)]))
        elif tasks():
            reason = "names a task_index that meta/ does not have, so every task that it lists is a caption"
            listing.notice(f"episode {entry.number}", reason)
    # DROID joins three wordings of a task with bars, which are all that is left of a blank one.
    return tuple(task for task in captions if task.strip("| "))


def _choose_camera(meta: Meta, wanted: str | None, listing: Listing) -> str:
    videos, pictures = meta.features_of_type("video"), meta.features_of_type("image")
    if not (cameras := videos + pictures):
        raise HalationError(f"{meta.path} lists no camera: none of its features has the dtype video or image")
    first = meta.episodes[0]
    present = [name for name in videos if any(meta.video_file(entry, name).exists() for entry in meta.episodes)]
    present += pictures
    on_disk = f"the cameras on disk are {', '.join(present) or 'none'}"
    if wanted is not None and wanted not in cameras:
        raise HalationError(f"data.robot.camera is {wanted}, but {meta.path} lists {', '.join(cameras)}; {on_disk}")
    camera = wanted or (present or cameras)[0]
    if camera not in present:
        missing = f"{meta.video_file(first, camera)} for episode {first.number}"
        raise HalationError(f"{meta.root} has no video from the camera {camera}, such as {missing}; {on_disk}")
    if wanted is None and len(present) > 1:
        listing.notice(meta.root, f"is seen through {camera}; {on_disk}, and data.robot.camera chooses")
    return camera


def _read_steps(meta: Meta, columns: list[str], listing: Listing) -> dict[int, _Steps]:
    """Return each episode's rows by its number."""
    by_file: dict[Path, list[EpisodeEntry]] = defaultdict(list)
    for entry in meta.episodes:
        by_file[meta.data_file(entry)].append(entry)
    steps = {}
    widths: list[int] = []
    for path, entries in by_file.items():
        try:
            file = _ActionFile(path, columns, entries[0].number)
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
    listing.action_names = [name for pair in zip(columns, widths, strict=False) for name in meta.value_names(*pair)]
    return steps


def _cut(episode: Episode, segment_frames: int | None) -> Iterator[Episode]:
    """Yield segments whose lengths differ by at most one frame, so that no short tail is left."""
    frames = len(episode.actions)
    count = round(frames / (segment_frames or frames))
    if count < 2:
        yield episode
        return
    for start, stop in itertools.pairwise(frames * index // count for index in range(count + 1)):
        name = f"{episode.name}, frames {start} to {stop - 1}"
        yield Episode(name, episode.start_s + start / episode.fps, episode.fps, episode.actions[start:stop])


class _ActionFile:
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
            table = file.read(list(dict.fromkeys(_INDEXES + columns + [_TASK] * (_TASK in names))))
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
        self._rows, self._tasks = order, table[_TASK].to_numpy()[order] if _TASK in names else np.empty(0)

    def steps(self, episode: int) -> _Steps:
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
        return _Steps(actions, self._rows[rows], set(map(whole_number, self._tasks[rows].tolist())))


def _as_matrix(values: Any, episodes: np.ndarray, frames: np.ndarray, column: str, path: Path) -> np.ndarray:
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
        raise HalationError(f"the column {column} of {path} holds {values.type}, not numbers; see data.robot.actions")
    with np.errstate(over="ignore"):  # The infinity is reported with its frame.
        return values.to_numpy(zero_copy_only=False).astype(np.float32).reshape(len(frames), -1)
