"""Low-rank adapters, which peft puts into a network whose other weights are then frozen."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from halation.errors import HalationError, require_extra
from halation.sections import Section, suggest

_BASE = ".base_layer."


class LoraConfig(Section):
    rank: PositiveInt | None = None  # None trains the whole model
    alpha: PositiveFloat | None = None  # Updates are scaled by alpha / rank; by 1 without it.
    targets: list[str] | None = Field(default=None, min_length=1)  # endings of linear layers' names

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if not self.rank and (self.alpha or self.targets):
            raise ValueError("alpha and targets do nothing without adapters; set model.lora.rank, or remove them")
        return self


def add_lora(network: nn.Module, config: LoraConfig, candidates: Sequence[str], base_dtype: torch.dtype) -> None:
    """`candidates` are the linear layers that may be adapted, and by default all are.

    The network is on the meta device. The candidates' frozen weights, which are nearly all of it, take `base_dtype`.
    """
    require_extra("peft", "peft")
    import peft

    assert config.rank
    for target in config.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in candidates):
            endings = dict.fromkeys(name.split(".", 2)[-1] for name in candidates)
            raise HalationError(f"model.lora.targets: no layer ends in {target}; {suggest(target, endings)}")
    endings_wanted = tuple(f".{target}" for target in config.targets or ())
    names = [name for name in candidates if not endings_wanted or f".{name}".endswith(endings_wanted)]
    settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha or config.rank, target_modules=names)  # type: ignore[arg-type,unused-ignore]
    with torch.device("meta"):
        peft.inject_adapter_in_model(settings, network.requires_grad_(False), low_cpu_mem_usage=True)
    for name in candidates:
        layer = network.get_submodule(name)
        getattr(layer, "base_layer", layer).to(base_dtype)


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def plain_name(name: str) -> str:
    """A frozen weight's name as it is without adapters."""
    return name.replace(_BASE, ".")


def with_adapters(network: nn.Module, base: Iterable[tuple[str, Tensor]], seed: int) -> Iterator[tuple[str, Tensor]]:
    """`base` under the adapted network's names, and then adapters that change nothing yet."""
    shapes = {name: value.shape for name, value in network.state_dict().items()}
    adapted = {plain_name(name): name for name in shapes}
    for name, value in base:
        yield adapted[name], value
    for name in filter(is_adapter, shapes):
        generator = torch.Generator().manual_seed(seed ^ zlib.crc32(name.encode()))
        bound = 1 / math.sqrt(shapes[name][1]) if ".lora_A." in name else 0
        yield name, torch.empty(shapes[name]).uniform_(-bound, bound, generator=generator)
