"""The devices that a plan is for: this machine's, or some that are named."""

from dataclasses import dataclass

import torch

from halation.callbacks.hardware import DATA_SHEETS, DataSheet, listed_name
from halation.device_memory import host_bytes
from halation.devices import computes_in, default_device, device_name, loops_over_experts, resolve_dtype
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

    def loops_over_experts(self, dtype: torch.dtype) -> bool:
        if self.device:
            return loops_over_experts(dtype, self.device)
        return not (self.sheet and self.sheet.has_grouped_matmul and dtype == torch.bfloat16)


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
    elif device.type != "cpu":
        name, memory = device_name(device), torch.get_device_module(device).mem_get_info(device)[1]
        sheet = DATA_SHEETS.get(listed_name(name) or "")
    else:
        name, sheet, memory = "CPU", None, host_bytes() / devices
    return Machine(name, devices, int(memory_gib * GIB if memory_gib else memory), device, sheet)
