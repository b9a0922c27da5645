"""A run's folder, and the lock that keeps a second process out of it."""

import errno
import fcntl
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halation import files
from halation.errors import HalationError, check_format

FORMAT_VERSION = 1
_DISK_DELAY_S = 65  # NFS may remember for a minute that a file was absent.

log = logging.getLogger(__name__)


def _new_record() -> str:
    return json.dumps({"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]})


def _remedy() -> str:
    return f"restore it, or replace its text with {_new_record()}, which loses only the id that W&B knows the run by"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.samples = path / "samples"
        self.checkpoints = path / "checkpoints"
        self.skipped = path / "skipped.txt"
        self.scan = path / "scan.jsonl"
        self.index = path / "index.bin"
        self._record = path / files.RUN_RECORD

    def scan_of(self, revision: int) -> Path:
        """Each accepted change of the data has a scan of its own, since older checkpoints still need theirs."""
        return self.scan.with_suffix(f".{revision}.jsonl") if revision else self.scan

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock dies with its process, and unlike flock's is not kept alive by forked loader workers."""
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a+")
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    lock.seek(0)
                    raise HalationError(
                        f"{self.path} is in use by another process ({lock.read()}); stop it, or change job.path_local"
                    ) from None
                log.warning("%s cannot be locked (%s); start no second run in it.", self.path, error.strerror)
            with files.writing(self.path):
                lock.truncate(0)
                os.write(lock.fileno(), f"{os.getpid()} on {socket.gethostname()}".encode())
            yield

    def is_claimed(self) -> bool:
        return self._record.exists()

    def appears(self) -> bool:
        """Whether the folder that another rank has claimed is seen here, allowing for a network disk's delay."""
        deadline = time.monotonic() + _DISK_DELAY_S
        while not self.is_claimed() and time.monotonic() < deadline:
            time.sleep(0.5)
        return self.is_claimed()

    def claim(self) -> str:
        """Make this a run folder if it is not one yet, and give the run's id."""
        if not self.is_claimed():
            has_lost_it = any(self.checkpoints.glob("step_*/checkpoint.json"))
            for theirs in () if has_lost_it else (self.config, self.metrics, self.skipped, self.scan, self.index):
                if theirs.exists():
                    kept = theirs.replace(files.unused_name(theirs.with_suffix(f".original{theirs.suffix}")))
                    log.warning("%s was not written by a run; it is now %s.", theirs, kept.name)
            files.write_text(self._record, _new_record())
        if not (isinstance(run_id := self.read_record().get("id"), str) and run_id):
            raise HalationError(f"{self._record} is damaged, as it has no id; {_remedy()}")
        return run_id

    def read_record(self) -> dict[str, Any]:
        """Refuses the folder of a later release."""
        try:
            record = files.read_json(self._record)
        except HalationError as error:
            raise HalationError(f"{error}; {_remedy()}") from error
        if not isinstance(version := record.get("format_version"), int):
            raise HalationError(f"{self._record} is damaged, as it has no format_version; {_remedy()}")
        check_format(version, FORMAT_VERSION, self._record)
        return record
