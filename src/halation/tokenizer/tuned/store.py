"""A folder of what was measured and compiled, for one kind of machine, dtype and release."""

import hashlib
import logging
import os
import platform
import zlib
from contextlib import suppress
from pathlib import Path

import torch

from halation import files
from halation.devices import dtype_name
from halation.errors import HalationError

log = logging.getLogger(__name__)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "halation"


def _environment(device: torch.device) -> str:
    """All that can change a package or a choice, other than what its own name holds."""
    hardware = sorted(torch.cpu.get_capabilities().items())
    instructions = [name for name, value in hardware if value is True or name == "cpu_name"]
    facts: list[object] = [
        torch.__version__,
        platform.machine(),
        platform.libc_ver(),
        torch.backends.cpu.get_cpu_capability(),
    ]
    if device.type == "cuda":
        facts += [torch.cuda.get_device_name(device), torch.version.cuda, torch.backends.cudnn.version()]
    digest = hashlib.sha256(repr((facts, instructions)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


class Store:
    """Named entries that never change. Of the processes that share the folder, the first to write one decides it."""

    def __init__(self, root: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.folder = root / f"{device.type}-{dtype_name(dtype)}-{_environment(device)}"
        self._unsaved: dict[str, bytes] = {}

    def get(self, name: str) -> bytes | None:
        """An entry that fails its checksum is reported and removed, so that it is made again."""
        for path in self._paths(name):
            with suppress(OSError):  # Another process may be removing it, or the folder may be read-only.
                content = path.read_bytes()
                if path.stem == _checksum(content):
                    return content
                log.warning("%s is damaged, and will be made again.", path)
                path.unlink()
        return self._unsaved.get(name)

    def discard(self, name: str) -> None:
        for path in self._paths(name):
            with suppress(OSError):
                path.unlink()

    def put(self, name: str, content: bytes) -> bytes:
        """Give what the entry holds now, which may be another process's."""
        if (held := self.get(name)) is not None:
            return held
        try:
            # A folder, because renaming one onto a full one fails on every file system.
            with files.atomic(self.folder / Path(name).stem, shared=True) as scratch:
                scratch.mkdir()
                (scratch / (_checksum(content) + Path(name).suffix)).write_bytes(content)
        except HalationError as error:
            if (held := self.get(name)) is not None:
                return held
            if not self._unsaved:
                log.warning("The tokenizer's tuning will not outlast this process: %s", error)
            self._unsaved[name] = content
        return content

    def _paths(self, name: str) -> list[Path]:
        return list((self.folder / Path(name).stem).glob(f"*{Path(name).suffix}"))


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
