"""Copies between the host and a device that make neither wait for the other.

On CUDA a plain `.to(device)`, `torch.tensor(..., device=device)` or `.item()` waits for all the work that is queued,
and the device then idles until the host has queued more.
"""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor, an array or nested lists of numbers, by way of pinned memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type not in ("cpu", "meta") and tensor.device.type == "cpu" and not tensor.is_pinned():
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


class Readback:
    """A small tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor.to("cpu", non_blocking=True), None
        if tensor.device.type != "cpu":
            self._arrival = torch.get_device_module(tensor.device).Event()
            self._arrival.record()

    def tolist(self) -> Any:
        """Wait for the work that made the tensor, and for none that was queued after it."""
        if self._arrival:
            self._arrival.synchronize()
        return self._copy.tolist()
