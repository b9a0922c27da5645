"""Cosmos's JSON lines: a video a line, with captioned windows of its frames."""

from collections.abc import Iterator
from pathlib import Path

from halation.data.readers import columns
from halation.data.readers.captions import captions_in, is_blank
from halation.data.readers.labels import whole_number
from halation.data.readers.locate import Locator
from halation.data.readers.rows import Table
from halation.data.readers.text import Unusable, read_bytes
from halation.data.records import FrameSpan, Listing, Note, Record
from halation.media.source import Source

_SNIFFED_BYTES = 1 << 20


def is_cosmos(path: Path) -> bool:
    try:
        head = read_bytes(path, _SNIFFED_BYTES)
    except Unusable:
        return False
    return b'"vision_path"' in head.replace(b"\0", b"").lower()  # UTF-16 puts a zero beside each letter.


def cosmos_records(table: Table, locator: Locator, listing: Listing) -> Iterator[tuple[str, Record]]:
    """Each usable window's place and record. Notes go to `listing`."""
    listing.layout, path = "Cosmos", str(table.path)
    captionless: dict[str, None] = {}  # the keys of the windows that have no caption key
    for place, cells in table.rows:
        written, windows = cells.get(columns.COSMOS_MEDIA), cells.get(columns.COSMOS_WINDOWS)
        try:
            file = locator.find([table.path.parent], [] if is_blank(written) else [written])
            place += f" ({file.name})"
            if not windows or not isinstance(windows, list):
                raise Unusable(f"has no list of {columns.COSMOS_WINDOWS}")
        except Unusable as fault:
            listing.skipped.append(Note(path, f"{place} {fault}"))
            continue
        for number, window in enumerate(windows, 1):
            try:
                span, known = _span(window), columns.known_cells(window)
                if known.keys().isdisjoint(columns.CAPTION):
                    captionless |= dict.fromkeys(window)
                yield f"window {number} of {place}", Record(Source(str(file)), captions_in(known), part=span)
            except Unusable as fault:
                listing.skipped.append(Note(path, f"window {number} of {place} {fault}"))
    if captionless:
        listing.notices.append(Note(path, f"holds a window that {columns.no_caption_among(captionless)}"))


def _span(window: object) -> FrameSpan:
    if not isinstance(window, dict):
        raise Unusable("is not a JSON object")
    start, end = whole_number(window.get("start_frame")), whole_number(window.get("end_frame"))
    step = whole_number(window.get("temporal_interval", 1))
    if start is None or end is None or step is None or not 0 <= start <= end or step < 1:
        raise Unusable("needs whole numbers with 0 <= start_frame <= end_frame and temporal_interval >= 1")
    return FrameSpan(start, end + 1, step)
