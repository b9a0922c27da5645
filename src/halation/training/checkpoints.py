"""Checkpoints: a folder for each saved step, with safetensors files and a manifest that holds their checksums.

A sharded run writes a file for each part and shard. A tensor is its rows in those files, joined in their order.
"""

import json
import logging
import os
import re
import shutil
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from halation import files
from halation.errors import HalationError, check_format
from halation.parallel.sharding import local, own_rows
from halation.parallel.world import World

FORMAT_VERSION = 2  # 1 had one shard, and does not say so
_MANIFEST = "checkpoint.json"
_OWN_CHECKSUM = "manifest_crc32"
_NOT_WHOLE = "is missing or does not match its checksum"

Parts = dict[str, dict[str, Tensor]]

log = logging.getLogger(__name__)


def _file_name(part: str, shard: int, shards: int) -> str:
    return f"{part}.safetensors" if shards == 1 else f"{part}.{shard:05d}.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    record: dict[str, Any]  # what the trainer saved beside the tensors
    shards: int
    checksums: dict[str, int] = field(default_factory=dict)  # by file
    _open_files: dict[str, Any] = field(default_factory=dict)

    def names(self, part: str) -> list[str]:
        return self._file(part, 0).keys()

    def load(self, part: str, name: str, target: Tensor) -> None:
        """Fill the rows of `target` that this rank holds, reading only those, however the checkpoint was sharded."""
        mine = local(target)
        if not target.ndim:
            mine.copy_(self._file(part, 0).get_tensor(name))
            return
        rows, each = own_rows(target), -(-len(target) // self.shards)
        for shard in range(rows.start // each, -(-rows.stop // each)) if rows else ():
            start, stop = max(rows.start, shard * each), min(rows.stop, (shard + 1) * each)
            stored = self._file(part, shard).get_slice(name)
            if stored.get_shape() != [min(each, len(target) - shard * each), *target.shape[1:]]:
                raise HalationError(f"{name} in {self.path} does not have the shape {[*target.shape]}")
            mine[start - rows.start : stop - rows.start].copy_(stored[start - shard * each : stop - shard * each])

    def load_all(self, part: str, targets: dict[str, Tensor]) -> None:
        if differing := sorted(set(self.names(part)) ^ targets.keys()):
            raise HalationError(f"{self.path} and the model that the config describes differ in {differing[0]}")
        for name, target in targets.items():
            self.load(part, name, target)

    def _file(self, part: str, shard: int) -> Any:
        name = _file_name(part, shard, self.shards)
        if name not in self._open_files:
            self._open_files[name] = safe_open(self.path / name, "pt")
        return self._open_files[name]


class Checkpoints:
    """Every rank of `world` must call `save` and `latest`; the other methods that write are for the first rank."""

    def __init__(self, folder: Path, world: World | None = None, beside_run: bool = False) -> None:
        """`beside_run` opens a checkpoint's weights at once, so that a live run may remove it meanwhile."""
        self._folder, self._world, self._beside_run = folder, world or World(), beside_run

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d{9})", path.name) for path in self._folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self._folder / f"step_{step:09d}"

    def save(self, step: int, parts: Parts, record: dict[str, Any], shards: int = 1) -> None:
        """Each of the first `shards` ranks writes its own rows, and the first names the folder when all are done."""
        world, rank = self._world, self._world.rank
        with files.atomic(self.path(step)) if rank == 0 else nullcontext() as made:
            if made:
                made.mkdir()
            scratch = world.gather(made)[0]
            assert scratch is not None
            mine = {_file_name(part, rank, shards): tensors for part, tensors in parts.items() if rank < shards}
            with files.writing(self.path(step)):
                checksums = {name: _write(scratch / name, tensors) for name, tensors in mine.items()}
            checksums = {name: value for theirs in world.gather(checksums) for name, value in theirs.items()}
            if rank == 0:
                manifest = {"format_version": FORMAT_VERSION, "step": step, "shards": shards, "crc32": checksums}
                manifest |= {"record": record}
                (scratch / _MANIFEST).write_text(json.dumps(manifest | {_OWN_CHECKSUM: _digest(manifest)}, indent=1))
                for name in checksums:  # safetensors makes its files private, whatever the umask
                    shutil.copymode(scratch / _MANIFEST, scratch / name)
        world.barrier()

    def latest(self, only: int | None = None) -> Checkpoint | None:
        """Return the newest whole one, or that of step `only`. Damaged ones are named, and never start a run afresh."""
        faults, steps = list[str](), self._world.gather(self.steps())[0]
        if steps and only not in (None, *steps):
            raise HalationError(f"{self._folder} has no step {only}; it keeps {', '.join(map(str, steps))}")
        for step in reversed(steps if only is None or not steps else [only]):
            found = self._open(step)
            damage = [fault for fault in self._world.gather(found if isinstance(found, str) else None) if fault]
            if damage and self._beside_run and step not in self.steps():  # A newer one has taken its place.
                return self.latest(only)
            if isinstance(found, Checkpoint) and not damage:
                for fault in faults if self._world.rank == 0 else ():
                    log.warning("Passing over a damaged checkpoint: %s", fault)
                return found
            faults.append(damage[0])
        if faults:
            everything = f"every checkpoint in {self._folder} is damaged; the newest: " * (only is None)
            raise HalationError(everything + faults[0])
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
        """The checkpoint, or what is wrong with this rank's share of its files."""
        path = self.path(step)
        try:
            manifest = files.read_json(path / _MANIFEST)
        except HalationError as error:
            return str(error)
        if isinstance(version := manifest.get("format_version"), int):
            check_format(version, FORMAT_VERSION, path)
        is_first_format = manifest.get("format_version") == 1 and {"crc32", "record"} <= manifest.keys()
        if manifest.pop(_OWN_CHECKSUM, None) != (None if is_first_format else _digest(manifest)):
            return f"{path / _MANIFEST} is not whole"
        checksums, opened = manifest["crc32"], {}
        for name in checksums if self._beside_run else ():
            try:
                if not name.partition(".")[0].endswith("optimizer"):  # No reader needs that, and it is the largest.
                    opened[name] = safe_open(path / name, "pt")  # It maps the file, which then outlasts its name.
            except (OSError, SafetensorError, RuntimeError):
                if _is_whole(path / name, checksums[name]):
                    raise
                return f"{path / name} {_NOT_WHOLE}"
        for name, checksum in list(checksums.items())[self._world.rank :: self._world.size]:
            # What a live run has removed since it was mapped, that run had only just written whole.
            if not _is_whole(path / name, checksum) and (path.exists() or not self._beside_run):
                return f"{path / name} {_NOT_WHOLE}"
        return Checkpoint(path, step, manifest["record"], manifest.get("shards", 1), checksums, opened)


def _is_whole(path: Path, checksum: int) -> bool:
    try:
        return path.is_file() and file_checksum(path) == checksum
    except FileNotFoundError:
        return False


def snapshot(parts: Parts) -> Parts:
    """Copies on the CPU, which training can go on without disturbing."""
    cpu = torch.device("cpu")
    return {part: {name: value.to(cpu, copy=True) for name, value in values.items()} for part, values in parts.items()}


def _write(path: Path, tensors: dict[str, Tensor]) -> int:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    files.sync(path)
    return file_checksum(path)


def _digest(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def file_checksum(path: Path) -> int:
    with path.open("rb") as file:
        return files.checksum(file, os.fstat(file.fileno()).st_size)
