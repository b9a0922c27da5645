"""LeRobot datasets: episodes of one camera's video, with an action for each frame."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import Field, PositiveInt

from halation.data.readers.captions import clean_captions
from halation.data.readers.lerobot_actions import ActionFile
from halation.data.readers.lerobot_meta import EpisodeEntry, Meta
from halation.data.readers.text import Unusable
from halation.data.records import Episode, Listing, Note, Record
from halation.errors import HalationError
from halation.media.source import Source
from halation.sections import Section


class RobotConfig(Section):
    """The `data.robot` section."""

    camera: str | None = None  # by default the first whose videos are on disk
    actions: list[str] = Field(default=["action"])  # columns, joined in this order; none for the video alone
    segment_frames: PositiveInt | None = None  # cut each episode into samples of about this length


def read_lerobot(root: Path, robot: RobotConfig) -> Listing:
    listing = Listing("LeRobot")
    meta = Meta(root, listing)
    listing.layout += f" {meta.version}"
    if not meta.episodes:
        return listing
    camera = _choose_camera(meta, robot.camera, listing)
    actions = _read_actions(meta, robot.actions, listing)
    frames_before: dict[Path, int] = defaultdict(int)  # With no timestamps, a file's episodes follow one another.
    for entry in meta.episodes:
        video, start_s = meta.video_file(entry, camera), meta.start_s(entry, camera)
        start_s = frames_before[video] / meta.fps if start_s is None else start_s
        frames_before[video] += entry.length or len(actions.get(entry.number, ()))
        if entry.number not in actions:
            continue
        episode = Episode(f"episode {entry.number}", start_s, meta.fps, actions[entry.number])
        try:
            # DROID joins three wordings of a task with bars, which are all that is left of a blank one.
            captions = tuple(task for task in clean_captions(entry.cells.get("tasks")) if task.strip("| "))
        except Unusable as fault:
            listing.skipped.append(Note(str(video), f"{episode.name} {fault}"))
            continue
        stretches = _cut(episode, robot.segment_frames)
        listing.records += [Record(Source(str(video)), captions, part=stretch) for stretch in stretches]
    return listing


def _choose_camera(meta: Meta, wanted: str | None, listing: Listing) -> str:
    cameras, in_parquet = meta.features_of_type("video"), meta.features_of_type("image")
    if in_parquet and (wanted in in_parquet or not cameras):
        raise HalationError(
            f"{meta.root} keeps the pictures of {wanted or in_parquet[0]} in its Parquet files, and only video is "
            "read; convert the dataset to one with videos"
        )
    if not cameras:
        raise HalationError(f"{meta.path} lists no camera: none of its features has the dtype video")
    first = meta.episodes[0]
    present = [name for name in cameras if any(meta.video_file(entry, name).exists() for entry in meta.episodes)]
    on_disk = f"the cameras on disk are {', '.join(present) or 'none'}"
    if wanted is not None and wanted not in cameras:
        raise HalationError(f"data.robot.camera is {wanted}, but {meta.path} lists {', '.join(cameras)}; {on_disk}")
    camera = wanted or (present or cameras)[0]
    if camera not in present:
        missing = f"{meta.video_file(first, camera)} for episode {first.number}"
        raise HalationError(f"{meta.root} has no video from the camera {camera}, such as {missing}; {on_disk}")
    if wanted is None and len(present) > 1:
        listing.notices.append(
            Note(str(meta.root), f"is seen through {camera}; {on_disk}, and data.robot.camera chooses")
        )
    return camera


def _read_actions(meta: Meta, columns: list[str], listing: Listing) -> dict[int, np.ndarray]:
    """By episode number."""
    by_file: dict[Path, list[EpisodeEntry]] = defaultdict(list)
    for entry in meta.episodes:
        by_file[meta.data_file(entry)].append(entry)
    actions = {}
    widths: list[int] = []
    for path, entries in by_file.items():
        try:
            file = ActionFile(path, columns, entries[0].number)
        except Unusable as fault:
            listing.skipped += [
                Note(str(path), f"episode {entry.number} is lost: this file {fault}") for entry in entries
            ]
            continue
        if widths and file.widths != widths:
            raise HalationError(
                f"{path} (episode {entries[0].number}) has {file.widths} values in the columns {columns}, "
                f"but earlier episodes have {widths}; a dataset must be of one robot"
            )
        widths = file.widths
        for entry in entries:
            try:
                actions[entry.number] = file.actions(entry.number)
            except Unusable as fault:
                listing.skipped.append(Note(str(path), f"episode {entry.number} {fault}"))
                continue
            if entry.length not in (None, found := len(actions[entry.number])):
                reason = f"holds {found} frames of episode {entry.number}, though the list in meta/ says {entry.length}"
                listing.notices.append(Note(str(path), reason))
    listing.action_names = [name for pair in zip(columns, widths, strict=False) for name in meta.value_names(*pair)]
    return actions


def _cut(episode: Episode, segment_frames: int | None) -> Iterator[Episode]:
    """Stretches whose lengths differ by at most one frame, so that no short tail is left."""
    frames = len(episode.actions)
    count = round(frames / (segment_frames or frames))
    if count < 2:
        yield episode
        return
    for start, stop in itertools.pairwise(frames * index // count for index in range(count + 1)):
        name = f"{episode.name}, frames {start} to {stop - 1}"
        yield Episode(name, episode.start_s + start / episode.fps, episode.fps, episode.actions[start:stop])
