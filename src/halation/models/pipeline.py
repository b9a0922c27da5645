"""A published model in diffusers' pipeline layout, read as data alone: no code of its own is ever run."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from halation.errors import HalationError
from halation.files import read_json
from halation.models.hub import locate
from halation.tokenizer import WanTokenizer

KEY = "model.pretrained"
INDEX_FILE = "model_index.json"
KINDS = {"WanTransformer3DModel": "wan", "Cosmos3OmniTransformer": "mot"}
OWN_MOT = "HalationOmniMoT"  # in an export whose network diffusers does not have
# Any other component is at most copied.
READ_COMPONENTS = ("transformer", "vae", "scheduler", "text_encoder", "tokenizer", "text_tokenizer", "sound_tokenizer")
DATA_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja")

_UNFINISHED = "its download may not have finished"
_LIBRARIES = ("diffusers", "transformers", "halation")


class StoredWeights(Mapping[str, Tensor]):
    """The tensors of one component, in their stored dtypes, each read when it is asked for."""

    def __init__(self, folder: Path, key: str = KEY) -> None:
        """`key` opens each error."""
        self.folder, self._key = folder, key
        self._files: dict[str, Any] = {}
        for path in _weight_files(folder, key):
            try:
                file = safe_open(path, "pt")
            except FileNotFoundError as error:
                raise HalationError(f"{key}: {path} is missing; {_UNFINISHED}") from error
            except (OSError, SafetensorError) as error:
                raise HalationError(
                    f"{key}: {path} is cut off, damaged or a Git LFS pointer ({error}); {_UNFINISHED}"
                ) from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def check_fit(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Every key must be accounted for, on both sides."""
        faults = [f"{name} is missing" for name in expected if name not in self]
        for name in self:
            if name not in expected:
                faults.append(f"{name} is unknown")
            elif self.shape(name) != tuple(expected[name]):
                faults.append(f"{name} is {[*self.shape(name)]}, not {[*expected[name]]}")
            elif (dtype := self._files[name].get_slice(name).get_dtype()) not in ("BF16", "F16", "F32"):
                faults.append(f"{name} is stored as {dtype}, not as a float of 16 or 32 bits")
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise HalationError(f"{self._key}: {self.folder} does not fit its config: {'; '.join(faults[:3])}{more}")

    @cached_property
    def fingerprint(self) -> str:
        """Of each tensor's name, shape and first row, which training would change, without reading gigabytes."""
        digest = hashlib.sha256()
        for name in sorted(self):
            row = self._files[name].get_slice(name)[:1] if self.shape(name) else self[name]
            digest.update(json.dumps([name, self.shape(name)]).encode() + row.float().numpy().tobytes())
        return digest.hexdigest()[:16]


def fingerprint_of(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _weight_files(folder: Path, key: str) -> list[Path]:
    for stem in ("diffusion_pytorch_model", "model"):
        if (index := folder / f"{stem}.safetensors.index.json").is_file():
            return [folder / Path(name).name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
        if (single := folder / f"{stem}.safetensors").is_file():
            return [single]
    raise HalationError(f"{key}: {folder} has no safetensors weights; {_UNFINISHED}, and pickled ones are not read")


class Pipeline:
    """Only its configs are fetched until a component's files are asked for."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._folder = locate(source, KEY, [INDEX_FILE, "*/*config.json"])
        if not (self._folder / INDEX_FILE).is_file():
            raise HalationError(
                f"{KEY}: {source} has no {INDEX_FILE}; name a whole pipeline in diffusers' layout, such as "
                f"Wan-AI/Wan2.1-T2V-1.3B-Diffusers. If it is one, {_UNFINISHED}"
            )
        self.index = read_json(self._folder / INDEX_FILE)
        transformer = self.config("transformer") if "transformer" in self.components else {}
        self._refuse_own_code(transformer)
        if (found := transformer.get("_class_name")) not in (*KINDS, OWN_MOT):
            raise HalationError(
                f"{KEY}: {source} is a {found or self.index.get('_class_name')}, and only {' and '.join(KINDS)} "
                "can be fine-tuned"
            )
        if transformer.get("quantization_config"):
            raise HalationError(f"{KEY}: {source} is quantised; fine-tune the model that it was made from")
        self.kind = KINDS.get(found, "mot")

    @property
    def components(self) -> list[str]:
        return [
            name for name, entry in self.index.items() if name.isidentifier() and isinstance(entry, list) and any(entry)
        ]

    def config(self, component: str, name: str = "config.json") -> dict[str, Any]:
        if not (path := self._folder / component / name).is_file():
            raise HalationError(f"{KEY}: {self.source} has no {component}/{name}; {_UNFINISHED}")
        return read_json(path)

    def fetch(self, component: str) -> Path:
        folder = self.fetch_optional(component)
        if folder is None:
            raise HalationError(f"{KEY}: {self.source} has no {component}/; {_UNFINISHED}")
        return folder

    def fetch_optional(self, component: str) -> Path | None:
        folder = locate(self.source, KEY, [f"{component}/{pattern}" for pattern in DATA_FILES]) / component
        return folder if folder.is_dir() else None

    @cached_property
    def weights(self) -> StoredWeights:
        """The transformer's."""
        return StoredWeights(self.fetch("transformer"))

    def check_tokenizer(self, tokenizer: WanTokenizer, name: str) -> None:
        vae = self.config("vae")
        wanted = vae.get("z_dim", 16), vae.get("scale_factor_spatial") or 8
        if (given := (tokenizer.latent_ch, tokenizer.spatial_compression_factor)) != wanted:
            raise HalationError(
                "tokenizer.path {} gives {} channels at a compression of {}, but {} {} takes {} at {}; leave "
                "tokenizer.path out to use the model's own".format(name, *given, KEY, self.source, *wanted)
            )
        stated = self.config("transformer")
        # Wan's input has more channels than its output only with conditioning, which is refused under its own name.
        wan_channels = stated.get("out_channels", 16) or stated.get("in_channels", 16)
        channels = wan_channels if self.kind == "wan" else stated.get("latent_channel", 48)
        if channels != tokenizer.latent_ch:
            raise HalationError(
                f"tokenizer.path {name} gives {tokenizer.latent_ch} channels, but the transformer of {KEY} "
                f"{self.source} takes {channels}; restore the model's own vae/"
            )

    def _refuse_own_code(self, transformer: dict[str, Any]) -> None:
        """Only that code could say what the weights mean."""
        read = (name for name in self.components if name in READ_COMPONENTS)
        parts = [name for name in read if self.index[name][0] not in _LIBRARIES]
        parts += ["transformer"] if "auto_map" in transformer else []
        parts += ["pipeline"] if isinstance(self.index.get("_class_name"), list) else []
        if parts:
            raise HalationError(
                f"{KEY}: the {parts[0]} of {self.source} needs code of its own, which is never run; name a pipeline "
                "that is made of diffusers' and transformers' classes"
            )
