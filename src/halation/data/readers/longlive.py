"""LongLive's twin trees: `video/<folder>/<stem>.mp4` and `caption/<folder>/<stem>.json`."""

from pathlib import Path

from halation.data.readers import columns
from halation.data.readers.captions import READ_LIMIT, captions_in, json_fields
from halation.data.readers.text import Unusable, read_bytes
from halation.data.readers.walk import pairing_key, stem, suffix, top_folder
from halation.data.records import Listing, Note, Record
from halation.media.source import Source


def is_longlive(files: list[str]) -> bool:
    return any(map(_is_video, files)) and any(map(_is_caption, files))


def read_longlive(root: Path, files: list[str]) -> Listing:
    listing = Listing("LongLive")
    caption_files = {_key(name): name for name in files if _is_caption(name)}
    paired = set()
    for name in filter(_is_video, files):
        path = str(root / name)
        if (caption_file := caption_files.get(_key(name))) is None:
            listing.notices.append(Note(path, f"has no caption file {root / 'caption' / _key(name)}.json"))
            listing.records.append(Record(Source(path)))
            continue
        paired.add(caption_file)
        try:
            listing.records.append(Record(Source(path), _read_captions(root / caption_file, listing.notices)))
        except Unusable as fault:
            listing.skipped.append(Note(path, f"its caption file {root / caption_file} {fault}"))
    rest = (name for name in files if not _is_video(name) and name not in paired)
    listing.skipped += [
        Note(str(root / name), "is neither under video/ nor the caption of a file there") for name in rest
    ]
    return listing


def _read_captions(path: Path, notices: list[Note]) -> tuple[str, ...]:
    fields = json_fields(read_bytes(path, READ_LIMIT), str(path), notices)
    cells = columns.known_cells(fields)
    if cells.keys().isdisjoint(columns.CAPTION):
        notices.append(Note(str(path), columns.no_caption_among(fields)))
    return captions_in(cells)


def _is_video(name: str) -> bool:
    return top_folder(name) == "video"


def _is_caption(name: str) -> bool:
    return top_folder(name) == "caption" and suffix(name) == ".json"


def _key(name: str) -> str:
    return pairing_key(stem(name.partition("/")[2]))
