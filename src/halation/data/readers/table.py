"""Tables with a row for each picture or video. FastVideo's is one, whose paths start in `videos/`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from halation.data.readers import columns
from halation.data.readers.captions import captions_in, is_blank
from halation.data.readers.labels import clean_label
from halation.data.readers.locate import Locator
from halation.data.readers.rows import Table
from halation.data.readers.sidecars import read_sidecar
from halation.data.readers.text import Unusable
from halation.data.records import Listing, Note, Record
from halation.media.source import Source

FASTVIDEO = "videos2caption.json"


def table_records(table: Table, locator: Locator, listing: Listing) -> Iterator[tuple[str, Record]]:
    """Each usable row's place and record. Notes go to `listing`."""
    path = str(table.path)
    if table.path.name.lower() == FASTVIDEO:
        listing.layout = "FastVideo"
    found = table.has(*columns.CAPTION)
    if len(found) > 1:
        listing.notices.append(Note(path, f"takes each caption from the first of {', '.join(found)} that is filled"))

    bases, captioned = media_bases(table), bool(found)
    for place, cells in table.rows:
        try:
            file = locator.find(bases, media_cells(cells))
            place += f" ({file.name})"
            captions = captions_in(cells) if found else _captions_beside(file, locator, listing.notices)
        except Unusable as fault:
            listing.skipped.append(Note(path, f"{place} {fault}"))
            continue
        captioned |= bool(captions)
        label = clean_label(cells.get(columns.LABEL), path, place, listing.notices)
        yield place, Record(Source(str(file)), captions, label)
    if not captioned and any(name and not columns.known_name(name) for name in table.names):
        listing.notices.append(Note(path, columns.no_caption_among(table.names)))


def media_bases(table: Table) -> list[Path]:
    """The folders at which its paths may start."""
    folder = table.path.parent
    return [folder / "videos", folder] if table.path.name.lower() == FASTVIDEO else [folder]


def media_cells(cells: dict[str, Any], names: tuple[str, ...] = columns.MEDIA) -> list[object]:
    return [cells[name] for name in names if not is_blank(cells.get(name))]


def _captions_beside(file: Path, locator: Locator, notices: list[Note]) -> tuple[str, ...]:
    try:
        return read_sidecar(sidecar, notices) if (sidecar := locator.sidecar(file)) else ()
    except Unusable as fault:
        notices.append(Note(str(file), f"has no caption: {fault}"))
        return ()
