"""A tokenizer of the right shape and without weights, and what its encoding would cost."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halation.data.framing import DEFAULT_WINDOWS
from halation.data.samples import Sample
from halation.errors import HalationError
from halation.files import read_json
from halation.flops import compute_wan_vae_encoder_flops
from halation.geometry import WAN21, WAN22, Size, VAEShape
from halation.hub import locate
from halation.jobs.plan.inputs import UNSET
from halation.jobs.plan.machine import Machine
from halation.jobs.plan.tracing import Stretch, Trace, hollow, hollow_out
from halation.jobs.plan.workload import Pack
from halation.tokenizer import WanTokenizer
from halation.tokenizer.memory import Sizes
from halation.tokenizer.sources import CONFIG_FILE, DIFFUSERS_CLASS, read_source
from halation.tokenizer.vae import WanVAE
from halation.tokenizer.weights import TokenizerConfig, build_vae

_WAN22_NAMES = r"wan2\.2_vae|ti2v|cosmos3"
_WAN21_NAMES = r"wan2\.1|wan2\.2.*14b"  # Wan 2.2's large models kept the older VAE.
_TRACED_FRAMES = 17  # the first and a whole chunk, after which memory no longer grows
_ENTRY_HEADER_BYTES = 500


def find_shape(source: str) -> tuple[VAEShape, str | None]:
    """From a config where there is one, else from local weights, else from the name; and what had to be assumed."""
    path = Path(source).expanduser()
    if path.exists():
        return _configured_shape(path) or build_vae(read_source(path)[0], source).shape, None
    for pattern, shape in ((_WAN22_NAMES, WAN22), (_WAN21_NAMES, WAN21)):
        if re.search(pattern, source, re.IGNORECASE):
            return shape, f"By its name, the tokenizer {source} is taken to be the published Wan {shape.version} VAE."
    reason = "tokenizer.path is not set"
    if source != UNSET:
        try:
            folder = locate(source, "tokenizer.path", [CONFIG_FILE, f"vae/{CONFIG_FILE}"])
            if found := _configured_shape(folder):
                return found, None
        except HalationError:
            pass
        reason = f"no tokenizer was found at {source}"
    return WAN22, f"{reason}, so it is taken to be the published Wan 2.2 VAE."


def _configured_shape(folder: Path) -> VAEShape | None:
    for path in filter(Path.is_file, (folder / "vae" / CONFIG_FILE, folder / CONFIG_FILE)):
        stated: dict[str, Any] = read_json(path)
        if stated.get("_class_name") == DIFFUSERS_CLASS:
            width = stated.get("base_dim", WAN21.width)
            return VAEShape(
                "2.2" if stated.get("is_residual") else "2.1",
                width,
                stated.get("decoder_base_dim") or width,
                stated.get("z_dim", WAN21.latent_channels),
                tuple(stated.get("dim_mult", WAN21.multipliers)),
                stated.get("num_res_blocks", WAN21.blocks),
            )
    return None


class Encoding:
    def __init__(self, shape: VAEShape, config: TokenizerConfig, machine: Machine) -> None:
        dtype, channels = machine.dtype(config.dtype), shape.latent_channels
        with torch.device("meta"):
            vae = WanVAE(shape).to(machine.arithmetic(dtype))
        hollow_out(vae)
        self.tokenizer = WanTokenizer(vae, [0.0] * channels, [1.0] * channels, dtype, fingerprint="")
        self.parameters = sum(weight.numel() for weight in vae.parameters())
        self.weight_bytes = self.parameters * self.tokenizer.compute_dtype.itemsize
        self._is_cpu = machine.is_cpu
        self._traces: dict[tuple[int, Size, int, Sizes], tuple[Stretch, int]] = {}

    def flops(self, size: Size, frames: int) -> int:
        """Of the eager path, which falls short of the plain architecture only in what it skips of the first frame."""
        plain = partial(compute_wan_vae_encoder_flops, 1, shape=self.tokenizer.vae.shape)
        side = self.tokenizer.spatial_compression_factor
        skipped = plain(1, side, side) - self._trace(1, Size(side, side), 1)[1]  # for each latent pixel
        return plain(frames, size.height, size.width) - skipped * (math.prod(size) // side**2)

    def trace(self, samples: Pack, ranks: int, budget: int) -> tuple[Stretch, int]:
        """One call of the encoder on the micro-batch's bulkiest shape, and its FLOPs. `ranks` share the clips."""
        self.tokenizer.memory_budget = budget
        return self._trace(*self._calls(samples, ranks)[0])

    def peak_bytes(self, samples: Pack, ranks: int, budget: int) -> int:
        """On a CPU a lone clip may need more than a stack of them, so a few shapes are tried."""
        self.tokenizer.memory_budget = budget
        return max(self._trace(*call)[0].peak for call in self._calls(samples, ranks)[: 3 if self._is_cpu else 1])

    def decoding_bytes(self, size: Size, frames: int, budget: int) -> int:
        """For one clip, with its pixels."""
        self.tokenizer.memory_budget = budget
        pixels = 3 * frames * math.prod(size) * self.tokenizer.dtype.itemsize
        return self.tokenizer.choose_sizes(size, frames, decoding=True).peak_bytes + pixels

    def latent_bytes(self, sample: Sample) -> int:
        tokenizer = self.tokenizer
        return (
            tokenizer.latent_ch
            * math.prod(tokenizer.latent_grid(sample.size, sample.frames))
            * tokenizer.dtype.itemsize
        )

    def cache_bytes(self, samples: Iterable[Sample]) -> int:
        return sum(_ENTRY_HEADER_BYTES + windows_of(sample) * self.latent_bytes(sample) for sample in samples)

    def _calls(self, samples: Pack, ranks: int) -> list[tuple[int, Size, int]]:
        """The clips at a time, size and frames of each shape, with the bulkiest first."""
        calls, shapes = [], Counter((drawn.sample.size, drawn.sample.frames) for drawn in samples)
        for size, frames in sorted(shapes, key=lambda shape: -shapes[shape] * math.prod(shape[0]) * shape[1]):
            at_once = self.tokenizer.choose_sizes(size, frames, decoding=False).clips
            calls.append((min(-(-shapes[size, frames] // ranks), at_once), size, min(frames, _TRACED_FRAMES)))
        return calls

    def _trace(self, clips: int, size: Size, frames: int) -> tuple[Stretch, int]:
        key = (clips, size, frames, self.tokenizer.choose_sizes(size, frames, decoding=False))
        if key not in self._traces:
            pixels = hollow((clips, 3, frames, size.height, size.width), torch.float32)
            with Trace() as trace:
                flops = self.tokenizer.encode_and_count(pixels)[1]
            self._traces[key] = trace.stretches[0], flops
        return self._traces[key]


def windows_of(sample: Sample) -> int:
    """That a cache would hold."""
    return len(sample.starts) if sample.framing.windows else min(len(sample.starts), DEFAULT_WINDOWS)
