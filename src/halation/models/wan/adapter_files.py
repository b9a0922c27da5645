"""Adapter files under the names that Wan's trainers give them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from halation.errors import HalationError, check_format, first_few
from halation.models.wan.experts import HIGH, LOW
from halation.models.wan.names import to_wan
from halation.pretrained.longlive import student_in
from halation.pretrained.single_file import PICKLED
from halation.tokenizer.sources import as_weights, read_pickled

FORMAT_VERSION = 1
EXPERTS = {HIGH: "high_noise", LOW: "low_noise"}
_VERSION_KEY, _EXPERT_KEY = "halation_format_version", "halation_expert"
_PREFIX = re.compile(r"(model\.)?diffusion_model\.|transformer\.|base_model\.model\.|lora_unet_")
_PART = re.compile(r"(.+)\.(?:(lora_A|lora_B|lora_down|lora_up)(?:\.default)?\.weight|(alpha))")
_ROLES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", "alpha": "alpha"}


class LowRank(NamedTuple):
    """It adds `up @ down` to a layer's weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


def comfyui_file(layers: Mapping[str, LowRank], expert: str | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata. With no alpha in either, every reader takes the scale to be 1."""
    tensors = {
        f"diffusion_model.{to_wan(layer)}.lora_{half}.weight": value
        for layer, pair in layers.items()
        for half, value in zip("AB", pair, strict=True)
    }
    return tensors, {_VERSION_KEY: str(FORMAT_VERSION)} | ({_EXPERT_KEY: expert} if expert else {})


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise HalationError(
            f"{path} is cut off, damaged or not in safetensors format ({error}); copy or download it again"
        ) from error


class AdapterFile:
    def __init__(self, path: Path, longlive_scale: float = 1.0) -> None:
        """LongLive's checkpoints record no alpha, so the caller gives their scale."""
        self.path, self._plain_scale = path, 1.0
        if not path.is_file():
            fault = "is a folder" if path.is_dir() else "does not exist"
            raise HalationError(f"{path} {fault}; name an adapter's .safetensors file")
        if path.suffix.lower() in PICKLED and (student := student_in(read_pickled(path))):
            tensors, self._metadata, self._plain_scale = as_weights(student, path), dict[str, str](), longlive_scale
            self._keys, self._read = list(tensors), tensors.__getitem__
        else:
            file = _open_safetensors(path)
            self._keys, self._read, self._metadata = file.keys(), file.get_tensor, file.metadata() or {}
        version = self._metadata.get(_VERSION_KEY, "1")
        check_format(int(version) if version.isdecimal() else version, FORMAT_VERSION, path)

    @property
    def expert(self) -> str | None:
        """The one that it was made for, if its metadata or its name says so. The weights cannot tell."""
        named = set(re.findall(r"(?<![a-z])(high|low)(?:[ _-]?noise|$)", self.path.stem.lower()))
        return self._metadata.get(_EXPERT_KEY) or (f"{named.pop()}_noise" if len(named) == 1 else None)

    def layers(self, known: Iterable[str]) -> dict[str, LowRank]:
        """Return every layer in the file, in float32 and with its scale in `up`. Both sides use diffusers' names."""
        spellings = {
            form: name for name in known for each in (name, to_wan(name)) for form in (each, each.replace(".", "_"))
        }
        keys: dict[str, dict[str, str]] = defaultdict(dict)
        for key, (layer, role) in self._parsed_keys().items():
            if layer not in spellings:
                raise HalationError(f"{self.path} is an adapter of another model: this one has no layer for {key}")
            if (other := keys[spellings[layer]].setdefault(role, key)) != key:
                raise HalationError(f"{self.path} holds one tensor under two names, {other} and {key}; remove one")
        settings = self._peft_settings()
        return {layer: self._pair(layer, parts, settings) for layer, parts in keys.items()}

    def _parsed_keys(self) -> dict[str, tuple[str, str]]:
        """Return each key's layer, as the file spells it, and its role."""
        bare = {key: key[prefix.end() :] if (prefix := _PREFIX.match(key)) else key for key in self._keys}
        parsed = {key: (m[1], _ROLES[m[2] or m[3]]) for key, name in bare.items() if (m := _PART.fullmatch(name))}
        if "patch_embedding.weight" in bare.values():
            raise HalationError(f"{self.path} is a whole model, not an adapter; name it as model.pretrained")
        if others := [key for key in bare if key not in parsed]:
            raise HalationError(
                f"{self.path} holds {first_few(others, 3)}, which a plain LoRA cannot start from; use an adapter "
                "of low-rank pairs alone, or merge this one into the base and name the result as model.pretrained"
            )
        if not parsed:
            raise HalationError(f"{self.path} holds no tensors; name an adapter's .safetensors file")
        return parsed

    def _pair(self, layer: str, keys: dict[str, str], settings: dict[str, Any]) -> LowRank:
        parts, key = {role: self._read(key).float() for role, key in keys.items()}, min(keys.values())
        down, up, alpha = parts.get("down"), parts.get("up"), parts.get("alpha")
        if down is None or up is None:
            raise HalationError(f"{self.path} has {key} without both matrices of its layer; copy or download it again")
        if not (down.ndim == up.ndim == 2 and len(down) == up.shape[1] > 0 and (alpha is None or alpha.numel() == 1)):
            shapes = ", ".join(f"{keys[role]} is {[*value.shape]}" for role, value in parts.items())
            raise HalationError(f"{self.path} is not a LoRA of linear layers: {shapes}")
        up = up * (self._stated_scale(layer, len(down), settings) if alpha is None else alpha.item() / len(down))
        if not (down.isfinite().all() and up.isfinite().all()):
            raise HalationError(f"{self.path} is not finite in the layer of {key}; use an earlier step of that adapter")
        return LowRank(down, up)

    def _peft_settings(self) -> dict[str, Any]:
        """diffusers stores peft's config under the first key, and finetrainers under the second."""
        text = self._metadata.get("lora_adapter_metadata") or self._metadata.get("lora_config") or "{}"
        try:
            return {key.removeprefix("transformer."): value for key, value in json.loads(text).items()}
        except (ValueError, AttributeError) as error:
            raise HalationError(f"{self.path} has metadata that is not a JSON object, so its alpha is lost") from error

    def _stated_scale(self, layer: str, rank: int, settings: dict[str, Any]) -> float:
        """In peft, the first pattern that matches the end of a layer's name overrides the common alpha."""
        try:
            patterns = (settings.get("alpha_pattern") or {}).items()
            matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", layer))
            alpha = next(matches, settings.get("lora_alpha"))
            return (
                self._plain_scale
                if alpha is None
                else alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
            )
        except (TypeError, AttributeError, re.error) as error:
            raise HalationError(f"{self.path} has metadata whose alpha cannot be read: {error}") from error
