"""Weights as ComfyUI and other trainers keep them: in one file, under other names, and perhaps in fp8."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from halation.errors import HalationError, first_few
from halation.pretrained import longlive
from halation.pretrained.stored import DTYPES, StoredWeights
from halation.tokenizer.sources import as_weights, read_pickled
from halation.weight_files import Shapes, misfits

PICKLED = (".pth", ".pt", ".ckpt", ".bin")
_SUFFIXES = (".safetensors", ".sft", ".gguf", *PICKLED)
_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")
_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_FORMATS = ("float8_e4m3fn", "float8_e5m2")  # as ComfyUI names them
_MARKER = "scaled_fp8"
_SCALES = ("scale_weight", "weight_scale")
_INPUT_SCALES = ("scale_input", "input_scale")  # They serve only to round a layer's input to fp8, which we never do.
_TELLTALES = {  # parts of names
    "bitsandbytes__nf4": "bitsandbytes' NF4",
    "bitsandbytes__fp4": "bitsandbytes' FP4",
    ".weight_scale_2": "nvfp4",
    ".qweight": "packed integers",
}


def is_weight_file(source: str) -> bool:
    """One that is missing counts too, so that its name is never taken for a Hugging Face id."""
    path = Path(source).expanduser()
    return path.is_file() or (path.suffix.lower() in _SUFFIXES and not path.is_dir())


class SingleFile(StoredWeights):
    """Tensors in fp8 come back exactly: in bfloat16, or in float32 if they have a scale. Shards count as one file."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self._key = path, key
        if not path.exists():
            raise HalationError(f"{key}: {path} does not exist; check the path")
        if path.suffix.lower() == ".gguf":
            raise self._unsupported("GGUF")
        self._stored = _Pickled(path, key) if path.suffix.lower() in PICKLED else StoredWeights(path, key)
        self.is_longlive = longlive.MARK in self._stored.metadata
        self._names = {name: name for name in self._stored}  # ours, and the file's
        self._scales: dict[str, str] = {}  # by the file's name for the weight
        self._spell: Callable[[str], str] = str
        self.rename(lambda name: _PREFIX.sub("", name))
        self._read_quantisation()

    def rename(self, ours: Callable[[str], str | None], theirs: Callable[[str], str] = str) -> None:
        """`ours` gives None for a tensor that is known not to matter. Errors spell a name as `theirs` does."""
        names: dict[str, str] = {}
        for name, stored in self._names.items():
            if (new := ours(name)) and names.setdefault(new, stored) != stored:
                raise HalationError(f"{self._key}: {self.path} holds one tensor twice, as {names[new]} and as {stored}")
        self._names, self._spell = names, theirs

    def __getitem__(self, name: str) -> Tensor:
        return self._dequantised(self._names[name], self._stored[self._names[name]])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored.shape(self._names[name])

    def stored_as(self, name: str) -> str:
        return self._stored.stored_as(self._names[name])

    def first_rows(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name, (stored, row) in zip(names, self._stored.first_rows([self._names[x] for x in names]), strict=True):
            yield name, self._dequantised(stored, row)

    def check_fit(self, expected: Shapes) -> None:
        found = {self._spell(name): self.shape(name) for name in self}
        if faults := misfits(found, {self._spell(name): shape for name, shape in expected.items()}):
            raise HalationError(
                f"{self._key}: {self.path} does not fit the model: {first_few(faults, 3, '; ')}. "
                "Use the file of a published model, or of a fine-tune that has the same layers"
            )

    def _forget(self, name: str) -> None:
        del self._names[name]

    def _dequantised(self, stored: str, value: Tensor) -> Tensor:
        if stored in self._scales:
            return value.to(torch.float32, copy=True).mul_(self._stored[self._scales[stored]].float().reshape(()))
        return value.bfloat16() if value.dtype in _FP8.values() else value

    def _read_quantisation(self) -> None:
        """Pair each weight with its scale, and leave in `_names` only the model's own tensors."""
        declared = self._declared_formats()
        others = [*(x for x in declared if x not in _FORMATS), *(_TELLTALES[x] for x in _TELLTALES if self._has(x))]
        if others:
            raise self._unsupported(others[0])
        is_marked = self._names.pop(_MARKER, None)
        for name in list(self._names):
            layer, _, leaf = name.rpartition(".")
            if leaf in (*_SCALES, *_INPUT_SCALES, "comfy_quant") and (weight := self._names.get(f"{layer}.weight")):
                stored = self._names.pop(name)
                if leaf in _SCALES and self._scales.setdefault(weight, stored) != stored:
                    raise HalationError(f"{self._key}: {self.path} has two scales for {weight}; download it again")
        for name, stored in self._names.items():
            shape, dtype = self.shape(name), self.stored_as(name)
            if len(shape) > 1 and dtype not in (*DTYPES, *_FP8):
                raise self._unsupported(f"{dtype} ({stored})")
            if stored in self._scales and math.prod(self._stored.shape(self._scales[stored])) != 1:
                raise self._unsupported(f"fp8 with a scale for each row or block ({self._scales[stored]})")
            # ComfyUI scales linear layers, and only casts the tables that are looked up.
            is_linear = len(shape) == 2 and not re.search(r"shared|embed|attention_bias", name)
            if (is_marked or declared or self._scales) and is_linear and dtype in _FP8 and stored not in self._scales:
                raise HalationError(
                    f"{self._key}: {self.path} is in scaled fp8, but {stored} has no scale; download it again"
                )

    def _declared_formats(self) -> list[str]:
        try:
            layers = [*json.loads(self._stored.metadata.get("_quantization_metadata", "{}")).get("layers", {}).values()]
            for name in (name for name in self._stored if name.endswith(".comfy_quant")):
                layers.append(json.loads(self._stored[name].numpy().tobytes()))
            return sorted({str(layer if isinstance(layer, str) else layer["format"]) for layer in layers})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise HalationError(
                f"{self._key}: {self.path} does not say readably how it is quantised ({error!r}); download it again"
            ) from error

    def _has(self, part: str) -> bool:
        return any(part in name for name in self._names)

    def _unsupported(self, kind: str) -> HalationError:
        return HalationError(
            f"{self._key}: {self.path} is quantised as {kind}, which cannot be read; use the model's file in bf16, "
            "fp16, fp8 or scaled fp8"
        )


class _Pickled(StoredWeights):
    """A file of PyTorch's own, whose code is never run."""

    def __init__(self, path: Path, key: str) -> None:
        try:
            student = longlive.student_in(loaded := read_pickled(path))
            self._tensors, self.metadata = as_weights(student or loaded, path), {longlive.MARK: ""} if student else {}
        except HalationError as error:
            raise HalationError(f"{key}: {error}") from error

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name].detach().clone(memory_format=torch.contiguous_format)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def stored_as(self, name: str) -> str:
        dtype = self._tensors[name].dtype
        return next((label for label, known in (DTYPES | _FP8).items() if known == dtype), str(dtype))

    def first_rows(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._tensors[name].detach()[:1] if self.shape(name) else self[name]) for name in names)
