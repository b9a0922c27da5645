"""The peak that MFU is a fraction of."""

import math
import re
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from halation.devices import dtype_name, seconds_taken, without_tf32
from halation.errors import HalationError


@dataclass(frozen=True)
class HardwareTarget:
    name: str
    peak_tflops: float

    def __post_init__(self) -> None:
        if not 0 < self.peak_tflops < math.inf:
            raise HalationError(f"peak_tflops must be positive, not {self.peak_tflops}")


# Dense bfloat16 peaks from the makers' data sheets, by a pattern of the name that the driver reports.
_LISTED = {
    r"A100": HardwareTarget("A100", 312),
    r"H100 NVL": HardwareTarget("H100_NVL", 835),
    r"H100 PCIe": HardwareTarget("H100_PCIe", 756),
    r"H100": HardwareTarget("H100", 989),
    r"H200(?! NVL)": HardwareTarget("H200", 989),
    r"B200": HardwareTarget("B200", 2250),
    r"GB200": HardwareTarget("GB200", 2250),  # as Cosmos rates it, so that figures compare; torchtitan uses 2500
    r"MI300X": HardwareTarget("MI300X", 1300),
}
_PROBE_SECONDS = 2  # Long enough to outlast a busy moment, which would understate the peak and flatter MFU.


def listed_target(device_name: str, dtype: torch.dtype) -> HardwareTarget | None:
    if dtype != torch.bfloat16 or "MIG" in device_name:  # MIG is a slice of a GPU
        return None
    return next((target for name, target in _LISTED.items() if re.search(rf"\b{name}\b", device_name, re.I)), None)


def find_target(device: torch.device, dtype: torch.dtype) -> HardwareTarget:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    measured_name = re.sub(r"\W+", "_", f"{name} {dtype_name(dtype)} measured")
    return listed_target(name, dtype) or HardwareTarget(measured_name, _measure_peak(device, dtype) / 1e12)


def _measure_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The better of a matmul and a conv, in FLOP/s: on some CPUs the BLAS reaches half the speed of the convs."""
    generator = torch.Generator(device)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    side = 1024 if device.type == "cpu" else 8192
    matrix, image, weight = random(side, side), random(side // 256, 32, 32, 256), random(256, 3, 3, 256)
    probes = [
        (2 * side**3, lambda: matrix @ matrix),
        (2 * image.numel() * 9 * 256, lambda: F.conv2d(image.movedim(-1, 1), weight.movedim(-1, 1), padding=1)),
    ]
    peak, start = 0.0, time.perf_counter()
    with without_tf32(device):
        while time.perf_counter() - start < _PROBE_SECONDS:
            peak = max(peak, *(flops / seconds_taken(probe, device) for flops, probe in probes))
    return peak
