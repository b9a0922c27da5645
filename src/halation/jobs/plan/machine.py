"""The devices that a plan is for: this machine's, or some that are named."""

import ctypes
import os
import platform
import resource
from dataclasses import dataclass
from pathlib import Path

import torch

from halation.callbacks.hardware import DATA_SHEETS, DataSheet, listed_name
from halation.devices import computes_in, default_device, resolve_dtype
from halation.errors import HalationError

GIB = 2**30


@dataclass(frozen=True)
class Machine:
    name: str
    devices: int
    memory_bytes: int  # of each
    device: torch.device | None  # None for hardware that is not here
    sheet: DataSheet | None

    @property
    def is_cpu(self) -> bool:
        return self.device is not None and self.device.type == "cpu"

    def dtype(self, name: str) -> torch.dtype:
        if self.device:
            return resolve_dtype(name, self.device)
        return torch.bfloat16 if name == "auto" else getattr(torch, name)

    def arithmetic(self, dtype: torch.dtype) -> torch.dtype:
        """What a tokenizer of that dtype computes in."""
        return dtype if self.device is None or computes_in(dtype, self.device) else torch.float32


def choose_machine(hardware: str | None, devices: int, memory_gib: float | None) -> Machine:
    if devices < 1:
        raise HalationError(f"--devices must be at least 1, not {devices}")
    if memory_gib is not None and not 0 < memory_gib < 2**20:
        raise HalationError(f"--memory must be a positive number of GiB, not {memory_gib}")
    device = None if hardware else default_device()
    if device is None:
        wanted = str(hardware).replace(" ", "_").replace("-", "_").upper()
        if not (name := next((name for name in DATA_SHEETS if name.upper() == wanted), "")):
            raise HalationError(
                f"--hardware {hardware} is not listed; use one of {', '.join(DATA_SHEETS)}.\n"
                "For other hardware, plan on it without --hardware, or name the nearest and add --memory."
            )
        sheet: DataSheet | None = DATA_SHEETS[name]
        memory = DATA_SHEETS[name].memory_gib * GIB
    elif device.type == "cuda":
        name, memory = torch.cuda.get_device_name(device), torch.cuda.get_device_properties(device).total_memory
        sheet = DATA_SHEETS.get(listed_name(name) or "")
    else:
        name, sheet, memory = "CPU", None, _host_memory() / devices
    return Machine(name, devices, int(memory_gib * GIB if memory_gib else memory), device, sheet)


def resident_bytes() -> int:
    """What this process holds, as `top` shows it. Without Linux's count, the most that it has held."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    if (counts := Path("/proc/self/statm")).exists():
        return int(counts.read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS


def _host_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical
