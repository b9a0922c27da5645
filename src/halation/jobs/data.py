"""A dataset as the command line names it, for work that needs neither its labels nor its actions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from halation.data.config import DataConfig
from halation.data.dataset import Dataset
from halation.data.framing import DEFAULT_WINDOWS, Framing
from halation.data.opening import open_sources, scan_of
from halation.data.readers import RobotConfig
from halation.data.toml_sources import is_toml, read_toml
from halation.errors import HalationError
from halation.geometry import check_frames, parse_resolutions
from halation.limits import MAX_FPS
from halation.sections import validate


def check_fps(fps: float | None) -> None:
    if fps is not None and not 0 < fps <= MAX_FPS:
        raise HalationError(f"--fps must be above 0 and at most {MAX_FPS}, not {fps}")


def framing_of(size: str | None, frames: int | None, fps: float | None, windows: int | None = None) -> Framing:
    check_fps(fps)
    buckets = () if size is None else tuple(parse_resolutions(size.split(",")))
    return Framing(buckets, None if frames is None else check_frames(frames), fps, windows or DEFAULT_WINDOWS)


def without_actions(path: Path, camera: str | None) -> RobotConfig | None:
    return RobotConfig(camera=camera, actions=[]) if camera or (path / "meta" / "info.json").is_file() else None


def open_any(
    path: Path,
    framing: Framing,
    camera: str | None = None,
    keys: dict[str, Any] | None = None,
    scan_in: Path | None = None,
    **options: Any,
) -> Dataset:
    """`keys` are those of the `data` section. What `framing` leaves open, a TOML file may give for each source."""
    path = path.expanduser()
    listed, notices = read_toml(path) if is_toml(path) else ([], [])
    where = {"sources": listed} if listed else {"path": str(path)}
    data, sources = validate(DataConfig, where | (keys or {}) | {"fps": framing.fps}, ("data",)), []
    for source, stated in zip(data.to_sources(), data.listed, strict=True):
        buckets = framing.buckets or (source.framing.buckets if stated.size else ())
        sources.append(
            source._replace(framing=replace(framing, buckets=buckets, frames=framing.frames or stated.frames))
        )
    scan = scan_of(sources, [scan_in] if scan_in else [])
    dataset = open_sources(sources, robot=without_actions(path, camera), scan=scan, **options)
    dataset.notices[:0] = notices
    return dataset
