"""Finding a folder's manifests, and accounting for every row and every file."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from halation.data.readers import columns
from halation.data.readers.cosmos import cosmos_records, is_cosmos
from halation.data.readers.folder import add_files
from halation.data.readers.labels import number_classes
from halation.data.readers.locate import Locator
from halation.data.readers.rows import TABLE_SUFFIXES, Table, load_table
from halation.data.readers.table import FASTVIDEO, table_records
from halation.data.readers.walk import entries, is_document, suffix, top_folder
from halation.data.records import Listing, Note
from halation.errors import HalationError

_NAMES = {FASTVIDEO, *(f"metadata{kind}" for kind in TABLE_SUFFIXES)}


def load_manifests(root: Path, files: list[str]) -> tuple[list[Table], list[Note]]:
    """The manifest in `root`, or else those of its subfolders; and notes on those that turn out to list no media."""
    by_folder = defaultdict(list)
    for name in files:
        folder, _, base = name.rpartition("/")
        if base.lower() in _NAMES or (suffix(base) == ".jsonl" and is_cosmos(root / name)):
            by_folder[folder].append(base)
    tables, unfit = [], []
    for folder, names in sorted(by_folder.items()):
        if len(names) > 1:
            raise HalationError(
                f"{root / folder} holds several manifests, {', '.join(names)}; name one as the data path"
            )
        table = load_table(root / folder / names[0])
        if reason := _why_unfit(table):
            unfit.append(Note(str(table.path), reason))
            continue
        tables.append(table)
        if not folder:
            break
    return tables, unfit


def read_named_manifest(path: Path) -> Listing:
    table = load_table(path)
    if reason := _why_unfit(table):
        raise HalationError(f"{path} {reason}")
    locator = Locator()
    listing = _read_rows([table], locator)
    number_classes(listing, str(path))
    # The table may lie in a home folder or beside other splits, so only the folders that it draws on are searched.
    used = {Path(record.source.path).parent for record in listing.records}
    folders = sorted(folder for folder in used | {path.parent} if folder.is_relative_to(path.parent))
    beside = (
        folder / name
        for folder in folders
        if locator.can_list(folder)
        for name, is_folder in entries(folder)
        if not is_folder and not is_document(name)
    )
    listing.skipped += [
        Note(str(file), f"is in no usable row of {path}") for file in _unnamed(beside, listing, locator)
    ]
    return listing


def read_manifests(root: Path, files: list[str], tables: list[Table]) -> Listing:
    locator = Locator()
    listing = _read_rows(tables, locator)
    number_classes(listing, str(tables[0].path if len(tables) == 1 else root))
    if len(tables) > 1:
        reason = f"has manifests in {len(tables)} subfolders, which are read as one dataset; name one to use it alone"
        listing.notices.append(Note(str(root), reason))

    manifests = {table.path.parent: table.path for table in tables}
    has_labels = any(record.label is not None for record in listing.records)
    loose = []
    for file in _unnamed((root / name for name in files), listing, locator):
        manifest = next((manifests[folder] for folder in file.parents if folder in manifests), None)
        if manifest is None and not has_labels:
            loose.append(file.relative_to(root).as_posix())
        elif file != manifest:
            listing.skipped.append(Note(str(file), f"is in no usable row of {manifest or 'any manifest'}"))
    add_files(listing, root, loose)
    if not has_labels and listing.layout == "table":
        _take_classes_from_folders(listing, root, files)
    return listing


def _why_unfit(table: Table) -> str | None:
    if table.has(*columns.MEDIA, columns.COSMOS_MEDIA):
        return None
    if not table.names:
        return "has no usable row" + "".join(f": {note.reason}" for note in table.notes.skipped[:1])
    found, known = columns.listed(table.names), " or ".join(columns.MEDIA)
    return f"has no media column: none of its columns ({found}) is named {known}"


def _read_rows(tables: list[Table], locator: Locator) -> Listing:
    listing = Listing("table")
    seen = set()
    for table in tables:
        listing.skipped += table.notes.skipped
        listing.notices += table.notes.notices
        read = cosmos_records if table.has(columns.COSMOS_MEDIA) else table_records
        for place, record in read(table, locator, listing):
            if (sample := (record.source.path, record.captions, record.label, record.part)) in seen:
                listing.skipped.append(Note(str(table.path), f"{place} is a duplicate of an earlier one"))
            else:
                seen.add(sample)
                listing.records.append(record)
    listing.notices += [
        Note(str(file), "is taken for a row that spells it in another case") for file in locator.recased
    ]
    return listing


def _unnamed(files: Iterable[Path], listing: Listing, locator: Locator) -> list[Path]:
    named = {record.source.path for record in listing.records}
    rest = [file for file in files if str(file) not in named]
    if all(is_document(file.name) for file in rest):
        return rest
    identities = {locator.identity(Path(path)) for path in named}  # A row may reach a file by another route.
    return [file for file in rest if locator.identity(file) not in identities]


def _take_classes_from_folders(listing: Listing, root: Path, files: list[str]) -> None:
    """Class folders keep their classes and their order when a table without labels adds captions to them."""
    if len(set(map(top_folder, files)) - {None}) < 2:
        return
    found = {str(root / name): (index, top_folder(name)) for index, name in enumerate(files)}
    places = [found.get(record.source.path, (len(files), None)) for record in listing.records]
    if len({folder for _, folder in places} - {None}) > 1:
        ordered = sorted(zip(places, listing.records, strict=True), key=lambda pair: pair[0][0])
        listing.records = [replace(record, label=folder) for (_, folder), record in ordered]
