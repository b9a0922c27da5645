"""Checkpoints: a folder for each saved step, with safetensors files and a manifest that holds their checksums."""

import json
import logging
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from halation import files
from halation.errors import HalationError, check_format

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    record: dict[str, Any]  # what the trainer saved beside the tensors

    def load(self, part: str) -> dict[str, Tensor]:
        return load_file(self.path / f"{part}.safetensors")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d{9})", path.name) for path in self._folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self._folder / f"step_{step:09d}"

    def save(self, step: int, parts: dict[str, dict[str, Tensor]], record: dict[str, Any]) -> None:
        with files.atomic(self.path(step)) as scratch:
            scratch.mkdir()
            for part, tensors in parts.items():
                try:
                    save_file(tensors, scratch / f"{part}.safetensors")
                except SafetensorError as error:
                    raise OSError(str(error)) from error
            checksums = {file.name: _checksum(file) for file in sorted(scratch.iterdir())}
            manifest = {"format_version": FORMAT_VERSION, "step": step, "crc32": checksums, "record": record}
            (scratch / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            for name in checksums:  # safetensors makes its files private, whatever the umask
                shutil.copymode(scratch / _MANIFEST, scratch / name)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are named, and are never a reason to start afresh."""
        faults: list[str] = []
        for step in reversed(self.steps()):
            found = self._open(step)
            if isinstance(found, Checkpoint):
                for fault in faults:
                    log.warning("Passing over a damaged checkpoint: %s", fault)
                return found
            faults.append(found)
        if faults:
            raise HalationError(f"every checkpoint in {self._folder} is damaged; the newest: {faults[0]}")
        return None

    def rewind(self, step: int) -> None:
        """Clear the way for the steps after `step`. Damaged checkpoints are set aside, not deleted."""
        files.remove_unfinished(self._folder)
        for later in (self.path(saved) for saved in self.steps() if saved > step):
            later.replace(files.unused_name(later.with_suffix(".damaged")))

    def prune(self, keep: int | None) -> None:
        for step in self.steps()[:-keep] if keep else ():
            files.remove(self.path(step))

    def _open(self, step: int) -> Checkpoint | str:
        """The checkpoint, or what is wrong with it."""
        path = self.path(step)
        try:
            manifest = files.read_json(path / _MANIFEST)
        except HalationError as error:
            return str(error)
        check_format(manifest.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
        if not {"format_version", "crc32", "record"} <= manifest.keys():
            return f"{path / _MANIFEST} is not whole"
        for name, checksum in manifest["crc32"].items():
            if not (path / name).is_file() or _checksum(path / name) != checksum:
                return f"{path / name} is missing or does not match its checksum"
        return Checkpoint(path, step, manifest["record"])


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
