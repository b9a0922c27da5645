"""A halo plan from flags, and from a config of Halation's or LongLive's. Nothing here needs torch."""

from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from halation import halo
from halation.config_file import read_config
from halation.errors import HalationError, first_line
from halation.geometry import TEMPORAL_FACTOR, check_frames

_DEFAULT_MODEL = "Wan2.2-TI2V-5B"
_MAX_RANKS = 2**16  # A slip of the keyboard should not fill the memory with windows.
# LongLive's keys stand at the top level or in one of these. Later ones win.
_LONGLIVE_SECTIONS = ("infra", "algorithm", "training", "data", "evaluation", "inference", "logging", "checkpoints")


class HaloPlan(TypedDict):
    """LongLive's fields, then ours."""

    config: str | None
    model_name: str
    temporal_compression_ratio: int
    total_latent_frames: int
    total_raw_frames: int
    sp_size: int
    halo_latents: int
    rank_metas: list[halo.RankMeta]
    total_work: float
    best_speedup: float
    exact: bool
    least_exact_halo: int


def plan_halo(
    config: Path | None,
    sp_size: int | None,
    halo_latents: int | None,
    latent_frames: int | None,
    raw_frames: int | None,
) -> HaloPlan:
    """Arguments that are not None override the file, whose own values for them are then not read."""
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
    if sp_size > _MAX_RANKS:
        raise HalationError(f"a plan is for at most {_MAX_RANKS} ranks, not {sp_size}; give a smaller --sp-size")

    if raw_frames is None:
        raw_frames = TEMPORAL_FACTOR * (latent_frames - 1) + 1
    metas = halo.compute_chunk_halo_metas(
        total_latent_frames=latent_frames,
        total_raw_frames=raw_frames,
        sp_size=sp_size,
        halo_latents=halo_latents,
        temporal_compression_ratio=TEMPORAL_FACTOR,
    )
    return HaloPlan(
        config=None if config is None else str(config),
        model_name=model_name,
        temporal_compression_ratio=TEMPORAL_FACTOR,
        total_latent_frames=latent_frames,
        total_raw_frames=raw_frames,
        sp_size=sp_size,
        halo_latents=halo_latents,
        rank_metas=metas,
        total_work=halo.total_work(metas),
        best_speedup=halo.best_speedup(metas),
        exact=halo.is_exact(metas),
        least_exact_halo=halo.least_exact_halo(),
    )


class _Setting(NamedTuple):
    key: str
    value: Any

    def count(self, least: int) -> int:
        # Quotes, and values from the environment, make text of a number.
        is_digits = isinstance(self.value, str) and self.value.isdecimal() and len(self.value) < 20
        return halo.require_count(self.key, int(self.value) if is_digits else self.value, least)


def _anywhere(key: str) -> list[str]:
    return [key, *(f"{section}.{key}" for section in _LONGLIVE_SECTIONS)]


def _find(tree: DictConfig, *keys: str) -> _Setting | None:
    """The last of these keys that has a value. Nothing else in the file is resolved, so it may be unfinished."""
    for key in reversed(keys):
        if not _has_parent(tree, key):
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


def _has_parent(tree: DictConfig, key: str) -> bool:
    *path, leaf = key.split(".")
    try:
        parent = OmegaConf.select(tree, ".".join(path))
    except OmegaConfBaseException:  # A section that cannot be resolved, or is no section, holds none of our keys.
        return False
    return isinstance(parent, ListConfig if leaf.isdigit() else DictConfig)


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
    name = _find(tree, "model.name", *_anywhere("model_kwargs.model_name"))
    if name and "wan" not in str(name.value).lower():
        raise HalationError(
            f"{name.key} is {name.value!r}, and only Wan's tokenizers are known; name one, such as {_DEFAULT_MODEL}"
        )
    return str(name.value) if name else _DEFAULT_MODEL
