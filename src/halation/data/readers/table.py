"""Tables with a row for each picture or video. FastVideo's is one, whose paths start in `videos/`."""

from collections.abc import Iterator

from halation.data.readers import columns
from halation.data.readers.captions import captions_in, is_blank
from halation.data.readers.labels import clean_label
from halation.data.readers.locate import Locator
from halation.data.readers.rows import Table
from halation.data.readers.text import Unusable
from halation.data.records import Listing, Note, Record
from halation.media.source import Source

FASTVIDEO = "videos2caption.json"


def table_records(table: Table, locator: Locator, listing: Listing) -> Iterator[tuple[str, Record]]:
    """Each usable row's place and record. Notes go to `listing`."""
    path, bases = str(table.path), [table.path.parent]
    if table.path.name.lower() == FASTVIDEO:
        listing.layout = "FastVideo"
        bases.insert(0, table.path.parent / "videos")
    found = table.has(*columns.CAPTION)
    if len(found) > 1:
        listing.notices.append(Note(path, f"takes each caption from the first of {', '.join(found)} that is filled"))
    elif not found and any(name and not columns.known_name(name) for name in table.names):
        listing.notices.append(Note(path, columns.no_caption_among(table.names)))

    media = table.has(*columns.MEDIA)
    for place, cells in table.rows:
        try:
            file = locator.find(bases, [cells[name] for name in media if not is_blank(cells.get(name))])
            place += f" ({file.name})"
            yield place, Record(Source(str(file)), captions_in(cells), clean_label(cells.get(columns.LABEL)))
        except Unusable as fault:
            listing.skipped.append(Note(path, f"{place} {fault}"))
