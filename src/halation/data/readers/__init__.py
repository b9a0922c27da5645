"""Detect a dataset's layout from its path, and list its records. No media file is opened here."""

from dataclasses import replace
from pathlib import Path

from halation.data.readers import columns
from halation.data.readers.discovery import Unfit, find_manifests, refuse_if_needed, refuse_rivals
from halation.data.readers.folder import is_longlive, read_file, read_folder, read_longlive
from halation.data.readers.idx import find_idx_images, read_idx
from halation.data.readers.lerobot import read_lerobot
from halation.data.readers.lerobot_meta import is_lerobot
from halation.data.readers.manifests import read_manifests, read_named_manifest
from halation.data.readers.masks import set_masks_apart
from halation.data.readers.prompts import read_prompts
from halation.data.readers.robot_config import RobotConfig
from halation.data.readers.rows import Table, is_table
from halation.data.readers.sidecars import TEXT_SUFFIXES, find_sidecars
from halation.data.readers.walk import is_document, is_named_as_media, list_files, suffix, top_folder
from halation.data.readers.webdataset import is_webdataset, read_webdataset
from halation.data.records import Listing, Note, Reading, Record
from halation.data.shots import with_prefix
from halation.errors import HalationError, first_few

__all__ = ["RobotConfig", "list_records"]
_PASSED_OVER = "is passed over, and the subfolders are the classes; to use it, name it as the data path"


def list_records(
    path: Path, robot: RobotConfig | None = None, *, for_classes: bool = False, reading: Reading | None = None
) -> Listing:
    """With `for_classes`, for a class-conditional model, class folders take priority over tables and captions."""
    listing = _read(path, robot, for_classes, reading := reading or Reading())
    set_masks_apart(listing, path if path.is_dir() else path.parent)
    if reading.caption_column and not any(record.captions for record in listing.records):
        found = first_few([f"\n  {path} {reason}" for path, reason in listing.notices], 3, "")
        raise HalationError(
            f"data.caption_column is {reading.caption_column}, but no sample has a caption there{found}"
        )
    if reading.frame_folders and not any(record.source.fps for record in listing.records):
        raise HalationError(f"data.frame_folders is set, but no folder in {path} holds only numbered pictures")
    if reading.caption_prefix and not reading.default_caption:
        bare = (record.source for record in listing.records if not record.captions)
        listing.notices += [Note(str(each), "it has no caption, so a text model sees only the prefix") for each in bare]
    if reading.caption_prefix or reading.default_caption:
        listing.records = [replace(record, captions=_completed(record.captions, reading)) for record in listing.records]
    return listing


def _completed(captions: tuple[str, ...], reading: Reading) -> tuple[str, ...]:
    prefixed = with_prefix if reading.has_shots else str.__add__
    return tuple(prefixed(reading.caption_prefix or "", text) for text in captions or [reading.default_caption or ""])


def _read(path: Path, robot: RobotConfig | None, for_classes: bool, reading: Reading) -> Listing:
    if not path.exists():
        raise HalationError(f"the data path {path} does not exist")
    if is_lerobot(path):
        return read_lerobot(path, robot or RobotConfig(), reading)
    if robot is not None:
        raise HalationError(
            f"data.robot is set, but {path} is not a LeRobot dataset, which has a meta/info.json with a "
            "codebase_version; name the folder that holds meta/, or remove data.robot"
        )
    if images := find_idx_images(path):
        return read_idx(images, reading)
    if path.is_dir():
        return _read_tree(path, for_classes, reading)
    if suffix(path.name) == ".toml":
        raise HalationError(f"{path} lists datasets, and one is needed here; name one of them, or make this data.path")
    if is_table(path.name):
        return read_named_manifest(path, reading)
    if suffix(path.name) == ".txt":
        return read_prompts(path, reading)
    if is_webdataset([path.name]):
        return read_webdataset(path.parent, [path.name], reading)
    return read_file(path, reading)


def _read_tree(root: Path, for_classes: bool, reading: Reading) -> Listing:
    files, closed = list_files(root)
    tables, unfit = find_manifests(root, files, reading)
    set_aside = {manifest.path.relative_to(root).as_posix() for manifest in unfit}
    files = [name for name in files if name not in set_aside]
    if for_classes and _has_class_folders(files):
        listing = _read_classes(root, files, tables, unfit, reading)
    else:
        listing = _read_layout(root, files, tables, reading)
        if tables or listing.layout == "folder":  # Shards and LongLive's trees bring their own captions.
            refuse_if_needed(unfit, listing)
    listing.skipped[:0] = closed + [Note(str(manifest.path), manifest.reason) for manifest in unfit]
    return listing


def _read_layout(root: Path, files: list[str], tables: list[Table], reading: Reading) -> Listing:
    if tables:
        refuse_rivals(tables)
        return read_manifests(root, files, tables)
    if is_longlive(files):
        return read_longlive(root, files, reading)
    if is_webdataset(files):
        return read_webdataset(root, files, reading)
    return read_folder(root, files, reading)


def _has_class_folders(files: list[str]) -> bool:
    if is_webdataset(files):  # The archives may be those that the folders came out of.
        return len({top_folder(name) for name in files if is_named_as_media(name)} - {None}) > 1
    return any(top_folder(name) and not is_document(name) for name in files)


def _read_classes(root: Path, files: list[str], tables: list[Table], unfit: list[Unfit], reading: Reading) -> Listing:
    """Read class folders for a class-conditional model, even if tables or captions lie among them."""
    if labelled := [table for table in tables if table.has(columns.LABEL)]:
        listing = read_manifests(root, files, labelled)
        if _outdo_folders(listing.records, root, files):
            refuse_rivals(labelled)
            return listing
    folders = {name.rpartition("/")[0] for name in files}
    paired = {sidecar for found in find_sidecars([*files, *folders]).values() for sidecar in found}
    texts = dict.fromkeys(name for name in files if suffix(name) in TEXT_SUFFIXES or name in paired)
    listing = read_folder(root, [name for name in files if name not in texts], reading)
    listing.skipped += [Note(str(root / name), "is not read, since the model learns from classes") for name in texts]
    passed_over = [table.path for table in tables] + [manifest.path for manifest in unfit]
    listing.notices += [Note(str(path), _PASSED_OVER) for path in passed_over]
    return listing


def _outdo_folders(records: list[Record], root: Path, files: list[str]) -> bool:
    """Return whether a table's labels do more than rename the folders, and cover every file in class folders."""
    given = {record.source.path: record.label for record in records if record.label is not None}
    labels = {name: label for name in files if (label := given.get(str(root / name)))}
    media = [name for name in files if top_folder(name) and is_named_as_media(name)]
    if len(set(map(top_folder, media))) < 2:
        return len(set(given.values())) > 1
    pairs = {(top_folder(name), label) for name, label in labels.items()}
    folder_count, label_count = len({folder for folder, _ in pairs}), len({label for _, label in pairs})
    return all(name in labels for name in media) and label_count > 1 and len(pairs) > min(folder_count, label_count)
