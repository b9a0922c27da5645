"""What devices can do by their data sheets, and the peak that MFU is a fraction of."""

import math
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from halation.devices import device_name, dtype_name, seconds_taken, without_tf32
from halation.errors import HalationError


@dataclass(frozen=True)
class HardwareTarget:
    name: str
    peak_tflops: float

    def __post_init__(self) -> None:
        if not 0 < self.peak_tflops < math.inf:
            raise HalationError(f"peak_tflops must be positive, not {self.peak_tflops}")


class DataSheet(NamedTuple):
    """The maker's figures. Links are those of one device, in each direction."""

    pattern: str  # of the name that the driver reports
    bfloat16_tflops: float  # dense
    float32_tflops: float  # without TF32
    memory_gib: float
    memory_gb_s: float
    link_gb_s: float  # within a node
    network_gb_s: float  # between nodes, in the maker's reference system
    node_size: int = 8
    has_grouped_matmul: bool = True  # a kernel of PyTorch's, in bfloat16


# The first pattern that matches counts.
DATA_SHEETS = {
    "A100": DataSheet(r"A100", 312, 19.5, 80, 2039, 300, 25, has_grouped_matmul=False),
    "H100_NVL": DataSheet(r"H100 NVL", 835, 60, 94, 3900, 64, 25),  # Its NVLink joins only pairs, so this is PCIe.
    "H100_PCIe": DataSheet(r"H100 PCIe", 756, 51, 80, 2000, 64, 25),
    "H100": DataSheet(r"H100", 989, 67, 80, 3350, 450, 50),
    "H200": DataSheet(r"H200(?! NVL)", 989, 67, 141, 4800, 450, 50),
    "B200": DataSheet(r"B200", 2250, 75, 180, 8000, 900, 50),
    # As Cosmos rates it, so that figures compare; torchtitan uses 2500.
    "GB200": DataSheet(r"GB200", 2250, 80, 186, 8000, 900, 50, node_size=72),
    "MI300X": DataSheet(r"MI300X", 1300, 163, 192, 5300, 448, 50, has_grouped_matmul=False),
}
_PROBE_SECONDS = 2  # Long enough to outlast a busy moment, which would understate the peak and flatter MFU.


def listed_name(reported: str) -> str | None:
    if "MIG" in reported:  # a slice of a GPU
        return None
    matches = (name for name, sheet in DATA_SHEETS.items() if re.search(rf"\b{sheet.pattern}\b", reported, re.I))
    return next(matches, None)


def listed_target(reported: str, dtype: torch.dtype) -> HardwareTarget | None:
    name = listed_name(reported)
    return HardwareTarget(name, DATA_SHEETS[name].bfloat16_tflops) if name and dtype == torch.bfloat16 else None


def find_target(device: torch.device, dtype: torch.dtype) -> HardwareTarget:
    name = device_name(device)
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
