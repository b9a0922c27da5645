"""Folders of pictures and videos, with a subfolder for each class or with no classes."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halation.data.dataset import Dataset
from halation.errors import HalationError
from halation.files import RUN_RECORD
from halation.geometry import Size
from halation.media import check_readable, read_clip
from halation.terminal import progress

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_FINGERPRINT_BYTES = 16384  # of each file, beside its name and length: reading all would take hours on a large set


@dataclass(eq=False)
class FolderDataset(Dataset):
    paths: list[str]

    def read(self, index: int, size: Size | None, max_frames: int) -> np.ndarray:
        return read_clip(self.paths[index], max_frames=max_frames, size=size)


def read_folder(root: Path, by_class: bool) -> FolderDataset:
    """Every readable file under `root`. With `by_class`, class ids follow the sorted names of its subfolders."""
    found = list(_walk(root, frozenset())) if root.is_dir() else [root]
    paths, skipped, fingerprint = [], [], hashlib.sha256()
    with progress("Scanning", len(found)) as advance:
        for path in found:
            try:
                check_readable(path)
                if by_class and root in (path, path.parent):
                    raise HalationError(f"{path} is in no class's folder; the layout is <class>/<picture>")
            except HalationError as error:
                skipped.append(str(error))
            else:
                paths.append(path)
                with path.open("rb") as file:
                    header = f"{path.relative_to(root).as_posix()}\0{path.stat().st_size}\0"
                    fingerprint.update(os.fsencode(header) + file.read(_FINGERPRINT_BYTES))
            advance()

    if by_class:
        folders = [path.relative_to(root).parts[0] for path in paths]
        ids = {name: index for index, name in enumerate(sorted(set(folders)))}
        labels = np.array([ids[name] for name in folders], np.int64)
        if root.is_dir():
            unused = (entry for entry in _entries(root) if entry.is_dir() and entry.name not in ids)
            skipped += [f"{folder} holds no usable file, so it is not a class" for folder in unused]
    else:
        ids, labels = {}, np.full(len(paths), -1)
    return FolderDataset(labels, list(ids), fingerprint.hexdigest()[:16], list(map(str, paths)), skipped=skipped)


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise HalationError(f"cannot list {folder}: {error.strerror}") from error
    visible = (entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER)
    return [entry for entry in visible if not (entry / RUN_RECORD).exists()]  # A run's sample grids are not data.


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Files in a fixed order. Links are followed, except back into a folder that is being walked."""
    if (real := folder.resolve()) not in ancestors:
        for entry in _entries(folder):
            yield from _walk(entry, ancestors | {real}) if entry.is_dir() else [entry]
