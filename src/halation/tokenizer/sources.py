"""Finds a tokenizer's files, on disk or on the Hugging Face Hub, and reads them without running their code."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from halation.errors import HalationError
from halation.files import read_json
from halation.hub import download
from halation.weight_files import UNFINISHED, shard_files

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
DIFFUSERS_CLASS = "AutoencoderKLWan"
_ORIGINAL_FILES = "Wan2.?_VAE.*"


def read_source(source: str | Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Return the weights under their stored names, and diffusers' config where there is one."""
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(str(source))
    if path.is_file():
        return read_weights(path), _vae_config(path.parent) if path.name.startswith("diffusion_pytorch") else None
    for folder in (path / "vae", path):
        if config := _vae_config(folder):
            shards = map(read_weights, _weight_files(folder))
            return {name: value for shard in shards for name, value in shard.items()}, config
    if len(originals := sorted(path.glob(_ORIGINAL_FILES))) == 1:
        return read_weights(originals[0]), None
    raise HalationError(
        f"{source} holds no single Wan VAE: expected a {CONFIG_FILE} of class {DIFFUSERS_CLASS}, here or in vae/, "
        "or one Wan2.1_VAE.pth or Wan2.2_VAE.pth"
    )


def _download(source: str) -> Path:
    looks_local = Path(source).suffix in (".pth", ".pt", ".safetensors")
    if looks_local or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.partition("@")[0]):
        raise HalationError(f"the tokenizer {source} does not exist; give a file, a folder or a Hugging Face id")
    absence = f"the tokenizer {source} does not exist here"
    # In Wan's own repositories the weights at the top are a transformer of many gigabytes, so check the config first.
    folder = download(source, [CONFIG_FILE, f"vae/{CONFIG_FILE}", "vae/*.safetensors*", _ORIGINAL_FILES], absence)
    if _vae_config(folder):
        download(source, ["diffusion_pytorch_model*.safetensors*"], absence)
    return folder


def _vae_config(folder: Path) -> dict[str, Any] | None:
    config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
    return config if config.get("_class_name") == DIFFUSERS_CLASS else None


def _weight_files(folder: Path) -> list[Path]:
    if shards := shard_files(folder / WEIGHTS_FILE):
        return shards
    for pattern in (WEIGHTS_FILE, "diffusion_pytorch_model.*.safetensors", "diffusion_pytorch_model.bin"):
        if files := sorted(folder.glob(pattern)):
            return files[:1]
    raise HalationError(f"{folder} has no {WEIGHTS_FILE}; {UNFINISHED}")


def read_weights(path: Path) -> dict[str, Tensor]:
    return as_weights(read_pickled(path), path)


def as_weights(loaded: Any, path: Path) -> dict[str, Tensor]:
    if not isinstance(loaded, dict) or not all(isinstance(value, Tensor) for value in loaded.values()):
        raise HalationError(f"{path} does not map names to tensors, as a model's weights do")
    return loaded


def read_pickled(path: Path) -> Any:
    """The file is mapped, not copied into memory, unless it has PyTorch's format from before zip archives."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise HalationError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if start[8:9] == b"{":  # Safetensors' header follows its 8-byte length.
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except HalationError:
        raise
    except pickle.UnpicklingError as error:
        raise HalationError(f"{path} is not a file of tensors alone, and pickled code is never run") from error
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, SafetensorError) as error:
        raise HalationError(f"cannot read {path}, which may be cut off or damaged: {error}") from error
