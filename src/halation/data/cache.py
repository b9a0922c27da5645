"""The latent cache: a safetensors file for each sample, named by everything that decides its numbers."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from halation import files
from halation.data.dataset import Dataset
from halation.data.samples import Sample
from halation.devices import dtype_name
from halation.errors import HalationError, check_format
from halation.tokenizer import WanTokenizer

FORMAT_VERSION = 1
# Raise this with any change to the pixels that a file, window and size give.
PREPROCESSING_VERSION = 1
TENSOR = "latents"  # [windows, C, T, h, w]

_ABOUT = "halation"  # the key of an entry's metadata
_ENTRY = re.compile(r"[^.].*\.([0-9a-f]{24})\.safetensors")


class DamagedEntry(HalationError):
    """The entry could be read, but its bytes are wrong."""


def scan_path(folder: Path, data: Path) -> Path:
    """Return where a cache keeps the scan of one dataset, with the hashes of its files."""
    return folder / "scans" / f"{hashlib.sha256(os.fsencode(data.resolve())).hexdigest()[:16]}.jsonl"


class WindowCache:
    """An entry holds a tensor for each of a sample's windows."""

    def __init__(self, folder: Path, made_by: dict[str, Any]) -> None:
        """`made_by` is all that decides the numbers, beside the sample."""
        self.folder, self._made_by = folder, made_by
        try:
            self._version = files.read_json(folder / files.CACHE_RECORD).get("format_version")
        except HalationError:
            self._version = None
        if not isinstance(self._version, int):
            self._version = None  # The mark is absent or damaged, and each entry states its own version.
        check_format(self._version or FORMAT_VERSION, FORMAT_VERSION, folder)
        names = (path.name for path in folder.glob("*.safetensors"))
        self._names = {match[1]: match[0] for match in map(_ENTRY.fullmatch, names) if match}

    @property
    def is_empty(self) -> bool:
        return not self._names

    def check_apart_from(self, dataset: Dataset) -> None:
        """Refuse a cache folder that holds media, because later scans skip cache folders and would lose it."""
        folder, sources = self.folder.resolve(), (sample.record.source.path for sample in dataset.samples)
        for parent in {str(dataset.path), *map(os.path.dirname, sources)}:
            if Path(parent).resolve().is_relative_to(folder):
                raise HalationError(f"{self.folder} holds data; give the latents a folder of their own")

    def prepare(self) -> None:
        """Mark the folder, so that it is not taken for data."""
        if self._version is None:
            with files.atomic(self.folder / files.CACHE_RECORD, shared=True) as scratch:
                scratch.write_text(json.dumps({"format_version": FORMAT_VERSION}))
            self._version = FORMAT_VERSION

    def path(self, sample: Sample) -> Path:
        """Return the entry's path. Only the key in its name identifies it, so renamed media keeps its entry."""
        file = sample.file
        key = self._key(sample, file.digest or [file.head, file.stamp])
        # Image features may be stored under a file's stamp, from a release that hashed only cached files whole.
        if (
            self._names
            and key not in self._names
            and (old := self._key(sample, [file.head, file.stamp])) in self._names
        ):
            key = old
        stem = re.sub(r"[^\w-]", "_", PurePath(str(sample.record.source)).stem)[:40] or "_"
        own = self.folder / f"{stem}.{key}.safetensors"
        return own if key not in self._names or own.exists() else self.folder / self._names[key]

    def _key(self, sample: Sample, content: object) -> str:
        decisive = [PREPROCESSING_VERSION, content, *sample.cut, *self._made_by.values()]
        return hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:24]

    def write(self, sample: Sample, path: Path, latents: Tensor) -> None:
        latents = latents.cpu().contiguous()
        about = {
            "format_version": FORMAT_VERSION,
            "name": path.name,
            "source": sample.name,
            "size": str(sample.size),
            "frames": sample.frames,
            "fps": sample.fps,
            "starts": list(sample.starts),
            "shape": latents.shape,
            "crc32": [_checksum(window) for window in latents],
            **self._made_by,
        }
        with files.atomic(path, shared=True) as scratch:
            scratch.write_bytes(save({TENSOR: latents}, {_ABOUT: json.dumps(about)}))


class LatentCache(WindowCache):
    def __init__(self, folder: Path, tokenizer: WanTokenizer, **more: Any) -> None:
        dtypes = {"dtype": dtype_name(tokenizer.dtype), "compute_dtype": dtype_name(tokenizer.compute_dtype)}
        super().__init__(folder, {"tokenizer": tokenizer.fingerprint, **dtypes, **more})


def check_entry(path: Path, *, values: bool) -> None:
    """Raise an error if the entry is damaged or has another's key. Without `values`, only its header is read."""
    with _opened(path, in_place=True) as (stored, about):
        for window in range(len(about["crc32"])) if values else ():
            _window(stored, about, window)


def read_window(path: Path, window: int, *, in_place: bool = True) -> tuple[Tensor, dict[str, Any]]:
    """Return one window's latents [C,T,h,w], and the metadata. With `in_place`, the file's name must hold its key."""
    with _opened(path, in_place) as (stored, about):
        if window >= (count := len(about["crc32"])):
            raise HalationError(f"{path} has windows 0 to {count - 1}, and no window {window}")
        return _window(stored, about, window), about


@contextmanager
def _opened(path: Path, in_place: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            if _ABOUT not in (metadata := file.metadata() or {}):
                raise HalationError(f"{path} was not written by `halation encode`")
            about = json.loads(metadata[_ABOUT])
            check_format(about["format_version"], FORMAT_VERSION, path)
            stored = file.get_slice(TENSOR)
            if stored.get_shape() != about["shape"]:
                raise ValueError("its shape is not the one that it states")
            if in_place and about["name"].split(".")[-2] != path.name.split(".")[-2]:
                raise HalationError(f"{path} holds the latents of another entry, {about['name']}")
            yield stored, about
    except HalationError:
        raise
    except FileNotFoundError as error:
        raise HalationError(f"{path} does not exist") from error
    except OSError as error:
        raise HalationError(f"cannot read {path}: {error}") from error
    except (SafetensorError, ValueError, LookupError, TypeError) as error:
        raise DamagedEntry(f"{path} is cut off or damaged ({error})") from error


def _window(stored: Any, about: dict[str, Any], window: int) -> Tensor:
    latents = stored[window].clone()  # The copy outlives the mapped file, which may be replaced.
    if _checksum(latents) != about["crc32"][window]:
        raise ValueError(f"window {window} does not match its checksum")
    return latents


def _checksum(latents: Tensor) -> int:
    return zlib.crc32(latents.flatten().view(torch.uint8).numpy().data)
