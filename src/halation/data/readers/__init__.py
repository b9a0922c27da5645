"""Telling a dataset's layout from its path, and listing its records. No media file is opened here."""

from pathlib import Path

from halation.data.readers.captions import MAX_CAPTION_CHARS
from halation.data.readers.folder import read_file, read_folder
from halation.data.readers.idx import find_idx_images, read_idx
from halation.data.readers.lerobot import RobotConfig, read_lerobot
from halation.data.readers.lerobot_meta import is_lerobot
from halation.data.readers.longlive import is_longlive, read_longlive
from halation.data.readers.manifests import load_manifests, read_manifests, read_named_manifest
from halation.data.readers.rows import TABLE_SUFFIXES
from halation.data.readers.walk import list_files
from halation.data.readers.webdataset import is_webdataset, read_webdataset
from halation.data.records import Listing
from halation.errors import HalationError

__all__ = ["MAX_CAPTION_CHARS", "RobotConfig", "list_records"]


def list_records(path: Path, robot: RobotConfig | None = None, *, for_classes: bool = False) -> Listing:
    if not path.exists():
        raise HalationError(f"the data path {path} does not exist")
    if is_lerobot(path):
        return read_lerobot(path, robot or RobotConfig())
    if robot is not None:
        raise HalationError(
            f"data.robot is set, but {path} is not a LeRobot dataset, which has a meta/info.json with a "
            "codebase_version; name the folder that holds meta/, or remove data.robot"
        )
    if images := find_idx_images(path):
        return read_idx(images)
    if path.is_dir():
        return _read_tree(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_named_manifest(path)
    if is_webdataset([path.name]):
        return read_webdataset(path.parent, [path.name])
    return read_file(path)


def _read_tree(root: Path) -> Listing:
    files = list_files(root)
    tables, unfit = load_manifests(root, files)
    set_aside = {note.path for note in unfit}
    files = [name for name in files if str(root / name) not in set_aside] if unfit else files
    if tables:
        listing = read_manifests(root, files, tables)
    elif is_longlive(files):
        listing = read_longlive(root, files)
    elif is_webdataset(files):
        listing = read_webdataset(root, files)
    else:
        listing = read_folder(root, files)
        # Class folders and sidecars do without a metadata file that is about something else; bare files do not.
        if unfit and not any(record.label or record.captions for record in listing.records):
            raise HalationError(f"{unfit[0].path} {unfit[0].reason}")
    listing.skipped[:0] = unfit
    return listing
