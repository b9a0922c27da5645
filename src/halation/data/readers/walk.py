"""The files of a dataset's folder, in the order that fixes the order of its samples."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from halation.errors import HalationError
from halation.files import CACHE_RECORD, RUN_RECORD

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_OUTPUT_MARKS = (RUN_RECORD, CACHE_RECORD)  # A run's sample grids and a cache's latents are not data.
_DOCUMENTS = {".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".yaml", ".yml", ".idx", ".npy", ".npz"}


def list_files(root: Path) -> list[str]:
    """Relative paths with forward slashes. Links are followed, except back into a folder that is being walked."""
    return list(_walk(root, "", frozenset()))


def entries(folder: Path) -> Iterator[tuple[str, bool]]:
    """The visible names in `folder`, sorted, each with whether it is a folder."""
    try:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if is_hidden(entry.name):
                continue
            is_folder = entry.is_dir()
            if not (is_folder and any((entry / mark).exists() for mark in _OUTPUT_MARKS)):
                yield entry.name, is_folder
    except OSError as error:
        raise HalationError(f"cannot list {folder}: {error.strerror}") from error


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def is_document(name: str) -> bool:
    return suffix(name) in _DOCUMENTS


def suffix(name: str) -> str:
    """In lower case, with its dot."""
    return name[len(stem(name)) :].lower()


def stem(name: str) -> str:
    """A relative path less its last suffix."""
    dot = name.rfind(".")
    return name[:dot] if dot > name.rfind("/") else name


def pairing_key(name: str) -> str:
    """macOS stores an accent as a character of its own, and most other systems do not."""
    return unicodedata.normalize("NFC", name)


def top_folder(name: str) -> str | None:
    folder, slash, _ = name.partition("/")
    return folder if slash else None


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) not in ancestors:
        for name, is_folder in entries(folder):
            yield from _walk(folder / name, f"{prefix}{name}/", ancestors | {real}) if is_folder else [prefix + name]
