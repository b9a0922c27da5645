"""Class folders for a model that learns from classes, whatever else lies among them."""

from pathlib import Path

from halation.data.readers import columns
from halation.data.readers.discovery import Unfit, refuse_rivals
from halation.data.readers.folder import read_folder
from halation.data.readers.manifests import read_manifests
from halation.data.readers.rows import Table
from halation.data.readers.walk import is_document, is_named_as_media, suffix, top_folder
from halation.data.readers.webdataset import is_webdataset
from halation.data.records import Listing, Note, Record

_PASSED_OVER = "is passed over, and the subfolders are the classes; to use it, name it as the data path"


def has_class_folders(files: list[str]) -> bool:
    if is_webdataset(files):  # The archives may be those that the folders came out of.
        return len({top_folder(name) for name in files if is_named_as_media(name)} - {None}) > 1
    return any(top_folder(name) and not is_document(name) for name in files)


def read_classes(root: Path, files: list[str], tables: list[Table], unfit: list[Unfit]) -> Listing:
    if labelled := [table for table in tables if table.has(columns.LABEL)]:
        listing = read_manifests(root, files, labelled)
        if _outdo_folders(listing.records, root, files):
            refuse_rivals(labelled)
            return listing
    listing = read_folder(root, [name for name in files if suffix(name) != ".txt"])
    texts = (name for name in files if suffix(name) == ".txt")
    listing.skipped += [Note(str(root / name), "is not read, since the model learns from classes") for name in texts]
    passed_over = [table.path for table in tables] + [manifest.path for manifest in unfit]
    listing.notices += [Note(str(path), _PASSED_OVER) for path in passed_over]
    return listing


def _outdo_folders(records: list[Record], root: Path, files: list[str]) -> bool:
    """Whether their labels do more than rename the folders, and leave out no file where those could be classes."""
    given = {record.source.path: record.label for record in records if record.label is not None}
    labels = {name: label for name in files if (label := given.get(str(root / name)))}
    media = [name for name in files if top_folder(name) and is_named_as_media(name)]
    if len(set(map(top_folder, media))) < 2:
        return len(set(given.values())) > 1
    pairs = {(top_folder(name), label) for name, label in labels.items()}
    folder_count, label_count = len({folder for folder, _ in pairs}), len({label for _, label in pairs})
    return all(name in labels for name in media) and label_count > 1 and len(pairs) > min(folder_count, label_count)
