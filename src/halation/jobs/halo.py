"""Plans halo windows from flags and from a Halation or LongLive config, without importing torch."""

from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from halation import halo
from halation.config_file import read_config
from halation.errors import HalationError, first_line
from halation.geometry import TEMPORAL_FACTOR, check_frames
from halation.limits import MAX_RANKS

_DEFAULT_MODEL = "Wan2.2-TI2V-5B"
# LongLive's keys stand at the top level or in one of these. Later ones win.
_LONGLIVE_SECTIONS = ("infra", "algorithm", "training", "data", "evaluation", "inference", "logging", "checkpoints")


def plan_halo(
    config: Path | None,
    sp_size: int | None,
    halo_latents: int | None,
    latent_frames: int | None,
    raw_frames: int | None,
) -> dict[str, Any]:
    """Return the settings, the windows and their cost, in that order. Arguments that are not None override the file."""
    tree = OmegaConf.create() if config is None else read_config(config)
    try:
        model_name = _model_name(tree)
        if sp_size is None:
            sp_size = _count(tree, "sequence_parallel_size", default=1, least=1)
        if halo_latents is None:
            halo_latents = _count(tree, "vae_halo_latents", default=halo.DEFAULT_HALO_LATENTS, least=0)
        if latent_frames is None:
            latent_frames = _latent_frames(tree)
    except HalationError as error:
        raise HalationError(f"{config}: {error}") from error
    if latent_frames is None:
        in_file = f"set data.frames or image_or_video_shape in {config}" if config else "a file with --config"
        raise HalationError(f"the clip's length is not known; give --latent-frames, or {in_file}")
    if sp_size > MAX_RANKS:
        raise HalationError(f"a plan is for at most {MAX_RANKS} ranks, not {sp_size}; give a smaller --sp-size")

    settings = {
        "temporal_compression_ratio": TEMPORAL_FACTOR,
        "total_latent_frames": latent_frames,
        "total_raw_frames": TEMPORAL_FACTOR * (latent_frames - 1) + 1 if raw_frames is None else raw_frames,
        "sp_size": sp_size,
        "halo_latents": halo_latents,
    }
    metas = halo.compute_chunk_halo_metas(**settings)
    lengths, clip = [meta["raw_frames"] for meta in metas], metas[-1]["raw_end"]
    return {
        "config": None if config is None else str(config),
        "model_name": model_name,
        **settings,
        "rank_metas": metas,
        "total_work": sum(lengths) / clip,
        "best_speedup": clip / max(lengths),  # All ranks wait for the longest window.
        "exact": halo.is_exact(metas),
        "least_exact_halo": halo.least_exact_halo(),
    }


class _Setting(NamedTuple):
    key: str
    value: Any

    def count(self, least: int) -> int:
        # A number arrives as a string if it is quoted or comes from the environment.
        is_digits = isinstance(self.value, str) and self.value.isdecimal() and len(self.value) < 20
        return halo.require_count(self.key, int(self.value) if is_digits else self.value, least)


def _anywhere(key: str) -> list[str]:
    return [key, *(f"{section}.{key}" for section in _LONGLIVE_SECTIONS)]


def _find(tree: DictConfig, *keys: str) -> _Setting | None:
    """Return the last of these keys that has a value. No other key is resolved, so the file may be unfinished."""
    for key in reversed(keys):
        section, _, leaf = key.rpartition(".")
        try:
            parent = OmegaConf.select(tree, section)
        except OmegaConfBaseException:  # A section that cannot be resolved, or is no section, holds none of our keys.
            continue
        if not isinstance(parent, ListConfig if leaf.isdigit() else DictConfig):
            continue
        try:
            value = OmegaConf.select(tree, key, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise HalationError(f"{key} has no value; set it in the file, or give its flag") from error
        except OmegaConfBaseException as error:
            raise HalationError(f"cannot read {key}: {first_line(error)}") from error
        if value is not None:
            return _Setting(key, value)
    return None


def _count(tree: DictConfig, key: str, default: int, least: int) -> int:
    setting = _find(tree, *_anywhere(key), f"parallel.{key}")
    return setting.count(least) if setting else default


def _latent_frames(tree: DictConfig) -> int | None:
    if shape := _find(tree, *_anywhere("image_or_video_shape")):
        is_shape = isinstance(shape.value, ListConfig) and len(shape.value) == 5
        if not (frames := is_shape and _find(tree, f"{shape.key}.1")):
            raise HalationError(f"{shape.key} must be the latents' [B, F, C, H, W], not {shape.value!r}")
        return frames.count(least=1)
    if frames := _find(tree, "data.frames"):
        count = frames.count(least=1)
        try:
            return 1 + check_frames(count) // TEMPORAL_FACTOR
        except HalationError as error:
            raise HalationError(f"{frames.key}: {error}") from error
    return None


def _model_name(tree: DictConfig) -> str:
    name = _find(tree, *_anywhere("model_name"), "model.name", *_anywhere("model_kwargs.model_name"))
    if name and "wan" not in str(name.value).lower():
        raise HalationError(
            f"{name.key} is {name.value!r}, and only Wan's tokenizers are known; name one, such as {_DEFAULT_MODEL}"
        )
    return str(name.value) if name else _DEFAULT_MODEL
