"""MFU is a fraction of a peak, which comes from the device's data sheet or is measured."""

import math
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from halation.devices import device_name, dtype_name, seconds_taken, without_tf32
from halation.errors import HalationError
from halation.sections import Amount


@dataclass(frozen=True)
class HardwareTarget:
    name: str
    peak_tflops: Amount

    def __post_init__(self) -> None:
        if not 0 < self.peak_tflops < math.inf:
            raise HalationError(f"peak_tflops must be positive, not {self.peak_tflops}")


class DataSheet(NamedTuple):
    """These are the maker's figures. Links are those of one device, in each direction."""

    pattern: str  # of the name that the driver reports
    bfloat16_tflops: float  # dense, with sums in float32
    float32_tflops: float  # without TF32
    memory_gib: float
    memory_gb_s: float
    link_gb_s: float  # within a node
    network_gb_s: float  # between nodes, in the maker's reference system
    node_size: int = 8
    has_grouped_matmul: bool = True  # a kernel of PyTorch's, in bfloat16
    host_gb_s: float = 64  # to or from the host's memory; PCIe 5.0 x16 by default


def _geforce(number: str, bfloat16: float, float32: float, gib: float, gb_s: float, pcie_gb_s: float) -> DataSheet:
    """The name must end with the number, because a Ti, a SUPER, a D and a laptop's GPU are other chips. Such cards
    reach each other by PCIe. They have no reference system, so a network of 100 Gb/s is assumed."""
    return DataSheet(f"RTX {number}$", bfloat16, float32, gib, gb_s, pcie_gb_s, 12.5, 8, False, pcie_gb_s)


# The first pattern that matches counts.
DATA_SHEETS = {
    "A100": DataSheet(r"A100", 312, 19.5, 80, 2039, 300, 25, has_grouped_matmul=False, host_gb_s=32),
    "H100_NVL": DataSheet(r"H100 NVL", 835, 60, 94, 3900, 64, 25),  # Its NVLink joins only pairs, so this is PCIe.
    "H100_PCIe": DataSheet(r"H100 PCIe", 756, 51, 80, 2000, 64, 25),
    "H100": DataSheet(r"H100", 989, 67, 80, 3350, 450, 50),
    "H200": DataSheet(r"H200(?! NVL)", 989, 67, 141, 4800, 450, 50),
    "B200": DataSheet(r"B200", 2250, 75, 180, 8000, 900, 50),
    # Cosmos rates it the same, so that figures compare; torchtitan uses 2500.
    "GB200": DataSheet(r"GB200", 2250, 80, 186, 8000, 900, 50, node_size=72, host_gb_s=225),
    "MI300X": DataSheet(r"MI300X", 1300, 163, 192, 5300, 448, 50, has_grouped_matmul=False),
    # The 3090, 4090 and 5090 are as in NVIDIA's whitepapers on the Ada and RTX Blackwell architectures. The bfloat16 of
    # the other two is twice their listed float32, as it is for those three.
    "RTX3090": _geforce("3090", 71.2, 35.6, 24, 936, 32),
    "RTX4060Ti": _geforce("4060 Ti", 44.1, 22.1, 16, 288, 16),
    "RTX4080": _geforce("4080", 97.5, 48.7, 16, 717, 32),
    "RTX4090": _geforce("4090", 165.2, 82.6, 24, 1008, 32),
    "RTX5090": _geforce("5090", 209.5, 104.8, 32, 1792, 64),
}
H100, GB200 = (HardwareTarget(name, DATA_SHEETS[name].bfloat16_tflops) for name in ("H100", "GB200"))
_PROBE_SECONDS = 2  # The probe must outlast a busy moment, which would understate the peak and flatter MFU.


def listed_name(reported: str) -> str | None:
    if "MIG" in reported:  # a slice of a GPU
        return None
    matches = (name for name, sheet in DATA_SHEETS.items() if re.search(rf"\b{sheet.pattern}\b", reported, re.I))
    return next(matches, None)


def find_target(device: torch.device, dtype: torch.dtype) -> HardwareTarget:
    reported = device_name(device)
    if (name := listed_name(reported)) and dtype == torch.bfloat16:
        return HardwareTarget(name, DATA_SHEETS[name].bfloat16_tflops)
    name = re.sub(r"\W+", "_", f"{reported} {dtype_name(dtype)} measured")
    return HardwareTarget(name, _measure_peak(device, dtype) / 1e12)


def _measure_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Return the better of a matmul and a conv, in FLOP/s: on some CPUs the BLAS has half the convs' speed."""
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
