"""File access with errors that name the file, and writes that a crash or a full disk cannot leave half done."""

import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from halation.errors import HalationError

RUN_RECORD = "run.json"  # marks a run folder
CACHE_RECORD = "halation_cache.json"  # marks a latent cache
_UNFINISHED, _LOCK = ".partial", ".lock.partial"
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_SHARED = re.compile(r"\.(.+\.[0-9a-f]{32}(?:\.([0-9a-f]{8}))?)(?:\.lock)?\.partial")
_ABANDONED_AFTER_S = 3600


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of the disk as one that names `path`."""
    try:
        yield
    except OSError as error:
        raise HalationError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which takes the name `path` once all of it is on disk.

    `shared` is for a path that several processes may write at once. Otherwise a second writer is refused.
    """
    own = path.with_name(f"{path.name}.{uuid.uuid4().hex}.{_HOST}") if shared else path
    with writing(path), claimed(own, waits=shared):
        _delete(scratch := _scratch(own))
        try:
            yield scratch
            for written in (*(scratch.iterdir() if scratch.is_dir() else ()), scratch):
                sync(written)
            scratch.replace(path)
            sync(path.parent)
        finally:
            _delete(scratch)


@contextmanager
def claimed(path: Path, waits: bool = False) -> Iterator[bool]:
    """Keep other writers of `path` out, by a lock beside it that ends with its process. Yield whether it is held."""
    name = path.with_name(f".{path.name}{_LOCK}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with writing(path):
            lock = name.open("ab")
        with lock:
            is_held = _lock(lock, path, waits)
            if not _has_name(lock, name):  # The last holder has removed this file, so it keeps no one out.
                continue
            try:
                yield is_held
            finally:
                name.unlink(missing_ok=True)
            return


def _has_name(file: BinaryIO, name: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), name.stat())
    except FileNotFoundError:
        return False


def _lock(file: BinaryIO, path: Path, waits: bool) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise HalationError(f"another process is writing {path}; wait for it, or write to another place") from None
        return False  # Some network disks have no locks.
    return True


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def remove(path: Path) -> None:
    """Delete a folder so that it is never seen with only some of its files."""
    _delete(path.replace(_scratch(path)))


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed process left of its writes in `folder`."""
    for scratch in folder.glob(f".*{_UNFINISHED}"):
        _delete(scratch)


def remove_abandoned(folder: Path) -> None:
    """Delete what killed processes left of their `shared` writes in `folder` and below it.

    Another host's lock may not show here, so its files must also have lain untouched for an hour.
    """
    for left in list(folder.rglob(f".*{_UNFINISHED}")):
        if match := _SHARED.fullmatch(left.name):
            with suppress(OSError, HalationError):
                is_old = time.time() - left.stat().st_mtime > _ABANDONED_AFTER_S
                if is_old or match[2] == _HOST:
                    with claimed(own := left.with_name(match[1])) as is_held:
                        if is_held or is_old:
                            _delete(_scratch(own))


def _scratch(path: Path) -> Path:
    return path.with_name(f".{path.name}{_UNFINISHED}")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(file: BinaryIO, length: int) -> int:
    """Return the CRC-32 of the first `length` bytes, and leave the file's position after them."""
    file.seek(found := 0)
    while block := file.read(min(length - file.tell(), 1 << 20)):
        found = zlib.crc32(block, found)
    return found


def rebased(path: str, old: str, new: Path) -> str:
    """Return where `path` is once the folder `old` has moved to `new`."""
    is_inside = path.startswith(old) and Path(path).is_relative_to(old)
    return str(new / Path(path).relative_to(old)) if is_inside else path


def unused_name(path: Path) -> Path:
    """`path`, with a number after it if it is taken."""
    names = (path.with_name(f"{path.name}.{number}") if number else path for number in itertools.count())
    return next(name for name in names if not name.exists())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise HalationError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise HalationError(f"cannot read {path}: it is not a JSON object")
    return content
