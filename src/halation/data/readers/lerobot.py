"""Read LeRobot datasets: episodes of video or pictures from one camera or several, with a row for each frame."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from halation.data.readers.captions import clean_captions
from halation.data.readers.lerobot_meta import EpisodeEntry, Meta
from halation.data.readers.lerobot_rows import INDEXES, Rows, read_steps
from halation.data.readers.robot_config import Columns, RobotConfig, pair_with_state, values_named
from halation.data.records import LAST, Camera, Episode, Listing, Reading, Record, RobotSchema, Unusable
from halation.errors import HalationError
from halation.media import Source


def read_lerobot(root: Path, robot: RobotConfig, reading: Reading) -> Listing:
    listing = Listing("LeRobot", reading)
    if reading.caption_column:
        raise HalationError(f"the captions of {root} are its episodes' tasks; remove data.caption_column")
    meta = Meta(root, listing)
    listing.layout += f" {meta.version}"
    if not meta.episodes:
        return listing
    cameras = _choose_cameras(meta, robot, listing)
    (steps, names), tasks = read_steps(meta, robot, listing), cache(lambda: meta.tasks(listing))
    if not steps:
        return listing
    listing.action_names = [name for column in robot.actions for name in names[column]]
    opening = np.quantile([rows.state[0] for rows in steps.values()], 0.5, axis=0, method="lower")
    listing.robot = _schema(robot, cameras, names, opening.tolist())
    recalled = [place for place, origin in enumerate(listing.robot.recalled) if origin is not None]
    for rows in steps.values() if recalled else ():  # No action precedes an episode, so the usual first one stands in.
        rows.state[:, recalled] = np.vstack([opening[recalled], rows.state[:-1, recalled]])
    by_camera = [
        dict((_pictures if camera in meta.features_of_type("image") else _videos)(meta, camera, steps, listing))
        for camera in cameras
    ]
    for entry in (entry for entry in meta.episodes if all(entry.number in each for each in by_camera)):
        (source, start_s), *others = (each[entry.number] for each in by_camera)
        name, own = f"episode {entry.number}", steps[entry.number]
        episode = Episode(name, start_s, meta.fps, own.actions, own.state, tuple(others), name)
        try:
            captions = _captions(entry, own, tasks, listing)
            listing.records += [Record(source, captions, part=each) for each in _cut(episode, robot.segment_frames)]
        except Unusable as fault:
            listing.skip(source, f"{episode.name} {fault}")
    return listing


def _schema(robot: RobotConfig, cameras: list[str], names: Columns, opening: list[float]) -> RobotSchema:
    actions, state = ({column: names[column] for column in columns} for columns in (robot.actions, robot.state))
    relative = pair_with_state(robot.relative, actions, state)
    angles = robot.angles and [value for name in robot.angles for value in values_named(name, names, "angles")]
    widths = {column: len(values) for column, values in state.items()}
    taken, seen = ([value for values in columns.values() for value in values] for columns in (actions, state))
    recalled = [taken.index(name.removeprefix(LAST)) if name.startswith(LAST) else None for name in seen]
    return RobotSchema(cameras, widths, seen, relative, angles, recalled, opening)


def _videos(meta: Meta, camera: str, steps: dict[int, Rows], _: Listing) -> Iterator[tuple[int, Camera]]:
    """Yield each usable episode's number with its video, and the time at which it starts there."""
    frames_before: dict[Path, int] = defaultdict(int)  # With no timestamps, a file's episodes follow one another.
    for entry in meta.episodes:
        video, start_s = meta.video_file(entry, camera), meta.start_s(entry, camera)
        start_s = frames_before[video] / meta.fps if start_s is None else start_s
        frames_before[video] += entry.length or (len(steps[entry.number].rows) if entry.number in steps else 0)
        if entry.number in steps:
            yield entry.number, Camera(Source(str(video)), start_s)


def _pictures(meta: Meta, camera: str, steps: dict[int, Rows], listing: Listing) -> Iterator[tuple[int, Camera]]:
    for entry in (entry for entry in meta.episodes if entry.number in steps):
        path, rows, name = str(meta.data_file(entry)), steps[entry.number].rows, f"episode {entry.number}"
        if (np.diff(rows) != 1).any():
            listing.skip(path, f"{name} has its pictures out of order; sort the rows by {' and '.join(INDEXES)}")
        else:
            yield entry.number, Camera(Source(path, f"{camera}/{name}", int(rows[0]), len(rows), camera, meta.fps), 0.0)


def _captions(
    entry: EpisodeEntry, steps: Rows, tasks: Callable[[], dict[int | None, object]], listing: Listing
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


def _choose_cameras(meta: Meta, robot: RobotConfig, listing: Listing) -> list[str]:
    if not (cameras := meta.features_of_type("video") + meta.features_of_type("image")):
        raise HalationError(f"{meta.path} lists no camera: none of its features has the dtype video or image")
    first = meta.episodes[0]
    present = meta.cameras_on_disk()
    on_disk = f"the cameras on disk are {', '.join(present) or 'none'}"
    chosen, key = robot.named_cameras or (present or cameras)[:1], "cameras has" if robot.cameras else "camera is"
    for camera in chosen:
        if camera not in cameras:
            raise HalationError(f"data.robot.{key} {camera}, but {meta.path} lists {', '.join(cameras)}; {on_disk}")
        if camera not in present:
            missing = f"{meta.video_file(first, camera)} for episode {first.number}"
            raise HalationError(f"{meta.root} has no video from the camera {camera}, such as {missing}; {on_disk}")
    if not robot.named_cameras and len(present) > 1:
        listing.notice(meta.root, f"is seen through {chosen[0]}; {on_disk}, and data.robot.cameras chooses")
    return chosen


def _cut(episode: Episode, segment_frames: int | None) -> Iterator[Episode]:
    """Yield segments whose lengths differ by at most one frame, so that no short tail is left."""
    frames = len(episode.actions)
    count = round(frames / (segment_frames or frames))
    if count < 2:
        yield episode
        return
    for start, stop in itertools.pairwise(frames * index // count for index in range(count + 1)):
        name = f"{episode.name}, frames {start} to {stop - 1}"
        later, actions, state = start / episode.fps, episode.actions[start:stop], episode.state[start:stop]
        others = tuple(Camera(source, start_s + later) for source, start_s in episode.other_cameras)
        yield Episode(name, episode.start_s + later, episode.fps, actions, state, others, episode.name)
