"""Builds a tokenizer from stored weights, and saves a VAE in diffusers' layout."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from safetensors.torch import save
from torch import Tensor

from halation import files
from halation.devices import computes_in, dtype_name
from halation.errors import HalationError, check_format, first_few
from halation.geometry import ENCODER_TIME_STAGES, STAGES, TEMPORAL_FACTOR, VAEShape
from halation.limits import MAX_GIB
from halation.sections import Section
from halation.tokenizer.keys import diffusers_name, our_names
from halation.tokenizer.memory import DEFAULT_BUDGET, GIB
from halation.tokenizer.published import PUBLISHED_STATISTICS
from halation.tokenizer.sources import CONFIG_FILE, DIFFUSERS_CLASS, WEIGHTS_FILE, read_source
from halation.tokenizer.tokenizer import WanTokenizer
from halation.tokenizer.vae import WanVAE
from halation.weight_files import misfits

FORMAT_VERSION = 1
_FORMAT_KEY = "_halation_format_version"  # Diffusers ignores keys that start with an underscore.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

log = logging.getLogger(__name__)


class TokenizerConfig(Section):
    path: str = Field(min_length=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16", "float64"] = "auto"
    # The default is a share of the device's free memory.
    memory_budget_gib: PositiveFloat | None = Field(default=None, le=MAX_GIB)

    @property
    def memory_budget(self) -> int | None:
        return None if self.memory_budget_gib is None else int(self.memory_budget_gib * GIB)


def load_tokenizer(
    source: str | Path, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
) -> WanTokenizer:
    """Load a Wan 2.1 or 2.2 VAE from an original checkpoint, a diffusers folder or a Hugging Face id."""
    if dtype not in _DTYPES:
        raise HalationError(f"a tokenizer's dtype is one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise HalationError(f"{device!r} is not a device; use 'cpu', 'cuda' or 'cuda:N'") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        raise HalationError("this PyTorch sees no CUDA device; load the tokenizer with device='cpu'")
    stored, config = read_source(source)
    check_format((config or {}).get(_FORMAT_KEY, FORMAT_VERSION), FORMAT_VERSION, source)
    vae = build_vae(stored, source)
    mean, std = _statistics(vae.shape, config, source)
    fingerprint = _fingerprint(vae, mean, std)

    arithmetic = dtype if computes_in(dtype, device) else torch.float32
    if arithmetic != dtype:
        log.warning("This device has no %s instructions; the tokenizer computes in float32.", dtype_name(dtype))
    # The weights are copied, because safetensors maps the file, which may be replaced while a run goes on.
    weights = {name: value.to(device, arithmetic, copy=True) for name, value in vae.state_dict().items()}
    vae.load_state_dict(weights, assign=True)
    tokenizer = WanTokenizer(vae, mean, std, dtype, fingerprint)
    tokenizer.fit_budget(at_most=DEFAULT_BUDGET)
    return tokenizer


def build_vae(stored: dict[str, Tensor], source: object) -> WanVAE:
    """Build a VAE around these weights, whose names and shapes give its version and widths."""
    weights = {ours: stored[theirs] for theirs, ours in our_names(stored).items()}
    try:
        shape = _read_shape(weights)
    except KeyError as error:
        raise HalationError(f"{source} is not a whole Wan VAE: it has no {error.args[0]}") from error
    with torch.device("meta"):
        vae = WanVAE(shape)
    found, expected = ({name: value.shape for name, value in each.items()} for each in (weights, vae.state_dict()))
    if faults := misfits(found, expected):
        raise HalationError(f"{source} does not fit a Wan {shape.version} VAE: {first_few(faults, 3, '; ')}")
    vae.requires_grad_(False).load_state_dict(weights, assign=True)
    return vae


def _read_shape(weights: dict[str, Tensor]) -> VAEShape:
    width, pixel_channels = weights["encoder.conv_in.weight"].shape[:2]
    stage_widths = [len(weights[f"encoder.down_blocks.{stage}.resnets.0.conv1.weight"]) for stage in range(STAGES)]
    multipliers = tuple(stage_width // width for stage_width in stage_widths)
    return VAEShape(
        version="2.1" if pixel_channels == 3 else "2.2",
        width=width,
        decoder_width=len(weights["decoder.conv_in.weight"]) // multipliers[-1],
        latent_channels=len(weights["post_quant_conv.weight"]),
        multipliers=multipliers,
        blocks=sum(name.startswith("encoder.down_blocks.0.") and name.endswith("conv1.weight") for name in weights),
    )


def _statistics(shape: VAEShape, config: dict[str, Any] | None, source: object) -> tuple[list[float], list[float]]:
    if config and bool(config.get("is_residual")) != (shape.version == "2.2"):
        # These shortcuts have no weights, so only the config can tell of them.
        raise HalationError(f"{source} has the weights of Wan {shape.version}, but its is_residual does not agree")
    origin: Mapping[str, Any] = config or PUBLISHED_STATISTICS[shape.version]
    mean, std = list(origin.get("latents_mean") or ()), list(origin.get("latents_std") or ())
    finite = all(isinstance(value, int | float) and math.isfinite(value) for value in mean + std)
    if not (len(mean) == len(std) == shape.latent_channels and finite and min(std) > 0):
        raise HalationError(
            f"{source} needs a {CONFIG_FILE} in diffusers' layout with a latents_mean and a positive latents_std "
            f"for each of its {shape.latent_channels} latent channels"
        )
    return mean, std


def _fingerprint(vae: WanVAE, mean: list[float], std: list[float]) -> str:
    """Hash the weights and statistics. Neither the file layout nor the dtype of the tokenizer changes the hash."""
    digest = hashlib.sha256(torch.tensor([mean, std], dtype=torch.float32).numpy().data)
    for _, value in sorted(vae.state_dict().items()):
        digest.update(value.float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def diffusers_config(shape: VAEShape, mean: Sequence[float], std: Sequence[float]) -> dict[str, Any]:
    return {
        "_class_name": DIFFUSERS_CLASS,
        _FORMAT_KEY: FORMAT_VERSION,
        "base_dim": shape.width,
        "decoder_base_dim": shape.decoder_width,
        "z_dim": shape.latent_channels,
        "dim_mult": list(shape.multipliers),
        "num_res_blocks": shape.blocks,
        "attn_scales": [],
        "temperal_downsample": [stage in ENCODER_TIME_STAGES for stage in range(STAGES - 1)],  # diffusers' spelling
        "is_residual": shape.version == "2.2",
        "in_channels": shape.pixel_channels,
        "out_channels": shape.pixel_channels,
        "patch_size": shape.patch if shape.patch > 1 else None,
        "scale_factor_temporal": TEMPORAL_FACTOR,
        "scale_factor_spatial": shape.spatial_factor,
        "latents_mean": list(mean),
        "latents_std": list(std),
    }


def save_tokenizer(vae: WanVAE, mean: Sequence[float], std: Sequence[float], folder: Path) -> None:
    """Write a folder that `load_tokenizer` and diffusers both open. The config goes last, to mark it complete."""
    weights = {diffusers_name(name, vae.shape): value.cpu().contiguous() for name, value in vae.state_dict().items()}
    with files.atomic(folder / WEIGHTS_FILE) as scratch:
        scratch.write_bytes(save(weights, metadata={"format": "pt"}))
    files.write_text(folder / CONFIG_FILE, json.dumps(diffusers_config(vae.shape, mean, std), indent=2) + "\n")
