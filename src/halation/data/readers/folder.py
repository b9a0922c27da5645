"""Folders of pictures and videos: a subfolder names a class, and a text file beside a sample is its caption."""

from contextlib import suppress
from pathlib import Path

from halation.data.readers.rows import TABLE_SUFFIXES
from halation.data.readers.sidecars import pair_sidecars, read_sidecar
from halation.data.readers.text import Unusable
from halation.data.readers.walk import entries, suffix, top_folder
from halation.data.records import Listing, Note, Record
from halation.media.source import Source

_NOT_MEDIA = {
    **dict.fromkeys(TABLE_SUFFIXES, "is not media; if it is the table of samples, name it as the data path"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "is a workbook; if it is the table of samples, save it as metadata.csv"),
    ".tar": "is an archive among loose files; to read it as a shard, name it or give the shards their own folder",
}


def read_file(path: Path) -> Listing:
    listing, sidecar = Listing("file"), path.name
    with suppress(OSError):  # A folder may give its files and still refuse to be listed.
        sidecar = pair_sidecars([entry.name for entry in path.parent.iterdir()]).get(path.name, path.name)
    add_files(listing, path.parent, sorted({path.name, sidecar}))
    return listing


def read_folder(root: Path, files: list[str]) -> Listing:
    listing = Listing("folder")
    add_files(listing, root, files)
    classes = {record.label for record in listing.records}
    unused = [name for name, is_folder in entries(root) if is_folder and name not in classes]
    listing.skipped += [Note(str(root / name), "holds no usable file, so it is not a class") for name in unused]
    return listing


def add_files(listing: Listing, root: Path, files: list[str]) -> None:
    sidecars = pair_sidecars(files)
    for name in files:
        if (kind := suffix(name)) == ".txt":
            continue
        path = str(root / name)
        if kind in _NOT_MEDIA:
            listing.skipped.append(Note(path, _NOT_MEDIA[kind]))
            continue
        try:
            captions = read_sidecar(root / sidecars[name], listing.notices) if name in sidecars else ()
            listing.records.append(Record(Source(path), captions, top_folder(name)))
        except Unusable as fault:
            listing.skipped.append(Note(path, str(fault)))
    paired = set(sidecars.values())
    orphans = (name for name in files if suffix(name) == ".txt" and name not in paired)
    listing.skipped += [Note(str(root / name), "is the caption of no picture or video beside it") for name in orphans]
