"""Read the episodes that a LeRobot dataset's `meta` folder lists, in versions 2 and 3."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from halation.data.readers.columns import whole_number
from halation.data.readers.parquet import open_parquet
from halation.data.readers.rows import json_lines
from halation.data.readers.text import parse_json, read_text, sniff
from halation.data.records import Listing, Unusable
from halation.errors import HalationError

_INFO = "meta/info.json"
_PLACE_COLUMNS = ("/chunk_index", "/file_index", "/from_timestamp")


class EpisodeEntry(NamedTuple):
    number: int
    length: int | None  # frames
    cells: dict[str, Any]


def is_lerobot(root: Path) -> bool:
    return b"codebase_version" in sniff(root / _INFO)


class Meta:
    def __init__(self, root: Path, listing: Listing) -> None:
        self.root, self.path = root, root / _INFO
        try:
            info = parse_json(read_text(self.path, listing))
        except Unusable as fault:
            raise HalationError(f"{self.path} {fault}") from fault
        self._info: dict[str, Any] = info if isinstance(info, dict) else {}
        self.version = str(self._info.get("codebase_version"))
        if not self.version.startswith(("v2.", "v3.")):
            raise HalationError(f"{self.path} has codebase_version {self.version}; convert it to v2.1 or v3.0")
        self._shares_files = self.version.startswith("v3.")
        fps, features = self._info.get("fps"), self._info.get("features")
        if not isinstance(fps, int | float) or not 0 < fps < math.inf:
            raise HalationError(f"{self.path} has fps {fps!r}; give it the frame rate, a number above 0")
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise HalationError(f"{self.path} has no `features` object that describes each column and camera")
        self.fps, self._features = float(fps), features
        self.episodes = self._read_episodes(listing)

    def features_of_type(self, dtype: str) -> list[str]:
        return [name for name, feature in self._features.items() if feature.get("dtype") == dtype]

    def cameras_on_disk(self) -> list[str]:
        videos = self.features_of_type("video")
        present = [name for name in videos if any(self.video_file(entry, name).exists() for entry in self.episodes)]
        return present + self.features_of_type("image")

    def value_names(self, column: str, width: int) -> list[str]:
        names = self._features.get(column, {}).get("names")
        if isinstance(names, dict) and len(names) == 1:  # {"motors": [...]}
            (names,) = names.values()
        if isinstance(names, list) and len(names) == width:
            return [f"{column}.{name}" for name in names]
        return [column] if width == 1 else [f"{column}[{index}]" for index in range(width)]

    def data_file(self, episode: EpisodeEntry) -> Path:
        return self._fill("data_path", episode, "data")

    def video_file(self, episode: EpisodeEntry, camera: str) -> Path:
        return self._fill("video_path", episode, f"videos/{camera}", video_key=camera)

    def start_s(self, episode: EpisodeEntry, camera: str) -> float | None:
        start = episode.cells.get(f"videos/{camera}/from_timestamp")
        if start is not None and not (isinstance(start, int | float) and 0 <= start < math.inf):
            raise HalationError(f"episode {episode.number} of {self.root} has from_timestamp {start!r} for {camera}")
        return start

    def tasks(self, listing: Listing) -> dict[int | None, object]:
        """Return the tasks by their `task_index`."""
        path = self.root / ("meta/tasks.parquet" if self._shares_files else "meta/tasks.jsonl")
        try:
            if self._shares_files:
                with open_parquet(path) as file:
                    rows = file.read().to_pylist()
            else:
                rows = [cells for _, cells in self._rows(path, listing) if isinstance(cells, dict)]
            if not rows:
                raise Unusable("lists no task")
        except Unusable as fault:
            listing.notice(path, f"{fault}, so every task that an episode lists is a caption")
            return {}
        # In version 3 the text is the index of a data frame.
        return {whole_number(row.get("task_index")): row.get("task", row.get("__index_level_0__")) for row in rows}

    def _fill(self, key: str, episode: EpisodeEntry, group: str, **fields: str) -> Path:
        if self._shares_files:  # An extract with one file of each kind may leave these columns out.
            chunk, file = (episode.cells.get(f"{group}/{name}") or 0 for name in ("chunk_index", "file_index"))
        else:
            chunk, file = episode.number // (whole_number(self._info.get("chunks_size")) or 1000), episode.number
        numbers = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}
        values = {"episode_index": episode.number, **numbers, **fields}
        template: Any = self._info.get(key)
        try:
            return self.root / template.format(**values)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise HalationError(
                f"{self.path} has the {key} {template!r}, which is not a template of {', '.join(values)}"
            ) from error

    def _read_episodes(self, listing: Listing) -> list[EpisodeEntry]:
        pattern = "meta/episodes/**/[!.]*.parquet" if self._shares_files else "meta/episodes.jsonl"
        files = sorted(self.root.glob(pattern))
        if not files:
            raise HalationError(f"{self.root} has no list of episodes at {pattern.replace('[!.]', '')}; fetch it")
        episodes: dict[int, EpisodeEntry] = {}
        for file in files:
            try:
                rows = self._rows(file, listing)
            except Unusable as fault:
                raise HalationError(f"{file} {fault}") from fault
            for place, cells in rows:
                number = whole_number(cells.get("episode_index")) if isinstance(cells, dict) else None
                if number is None or number in episodes:
                    listing.skip(file, f"{place} has no episode_index of its own")
                else:
                    episodes[number] = EpisodeEntry(number, whole_number(cells.get("length")), cells)
        return [episodes[number] for number in sorted(episodes)]

    def _rows(self, path: Path, listing: Listing) -> list[tuple[str, Any]]:
        if not self._shares_files:
            return list(json_lines(read_text(path, listing), path, listing))
        with open_parquet(path) as file:
            names = file.schema_arrow.names  # Most of them are statistics.
            wanted = [n for n in names if n in ("episode_index", "tasks", "length") or n.endswith(_PLACE_COLUMNS)]
            return [(f"row {number}", cells) for number, cells in enumerate(file.read(wanted).to_pylist(), 1)]
