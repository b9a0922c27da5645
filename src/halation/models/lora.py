"""Low-rank adapters, which peft puts into a network whose other weights are then frozen."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, SerializationInfo, model_serializer, model_validator
from torch import Tensor, nn

from halation.errors import HalationError, require_extra
from halation.limits import MAX_FACTOR, MAX_WIDTH
from halation.parallel.sharding import local
from halation.sections import Section, suggest

_BASE = ".base_layer."


class LoraConfig(Section):
    rank: PositiveInt | None = Field(default=None, le=MAX_WIDTH)  # None trains the whole model
    # Updates are scaled by alpha / rank; by 1 without it.
    alpha: PositiveFloat | None = Field(default=None, le=MAX_FACTOR)
    targets: list[str] | None = Field(default=None, min_length=1)  # endings of linear layers' names
    init: str | list[str] | None = None  # an adapter file to start from, or one for each of two experts

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0

    @property
    def init_files(self) -> list[str]:
        return [self.init] if isinstance(self.init, str) else self.init or []

    def identity(self) -> dict[str, Any]:
        """A resume does not read the files that the run started from, so only their names count."""
        names = [PurePath(file).name for file in self.init_files]
        return self.model_dump(mode="json") | ({"init": names} if names else {})

    @model_serializer(mode="wrap")
    def _without_unset_init(self, serialize: Any, info: SerializationInfo) -> dict[str, Any]:
        """Runs and exports that do not use the key are stored as they were before it existed."""
        return {key: value for key, value in serialize(self).items() if key != "init" or self.init or info.include}

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if not self.rank and (self.alpha or self.targets):
            raise ValueError("alpha and targets do nothing without adapters; set model.lora.rank, or remove them")
        if self.init is not None and not (len(self.init_files) in (1, 2) and all(self.init_files)):
            raise ValueError("init is one adapter file, or a list of two: high noise, then low")
        if self.init and not self.rank:
            raise ValueError("init needs adapters to start; set model.lora.rank to the file's rank or more")
        return self


def adapted_layers(config: LoraConfig, candidates: Sequence[str]) -> list[str]:
    """Choose among the linear layers that may be adapted. By default all are."""
    for target in config.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in candidates):
            endings = dict.fromkeys(name.split(".", 2)[-1] for name in candidates)
            raise HalationError(f"model.lora.targets: no layer ends in {target}; {suggest(target, endings)}")
    wanted = tuple(f".{target}" for target in config.targets or ())
    return [name for name in candidates if not wanted or f".{name}".endswith(wanted)]


def add_lora(network: nn.Module, config: LoraConfig, layers: list[str]) -> None:
    """Freeze a network that is on the meta device, and give these layers adapters."""
    require_extra("peft", "peft")
    import peft

    assert config.rank
    settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha or config.rank, target_modules=layers)  # type: ignore[arg-type,unused-ignore]
    with torch.device("meta"):
        peft.inject_adapter_in_model(settings, network.requires_grad_(False), low_cpu_mem_usage=True)


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def plain_name(name: str) -> str:
    """A frozen weight's name as it is without adapters."""
    return name.replace(_BASE, ".")


def with_adapters(network: nn.Module, base: Iterable[tuple[str, Tensor]], seed: int) -> Iterator[tuple[str, Tensor]]:
    """`base` under the adapted network's names, and then adapters that change nothing yet."""
    adapted = {plain_name(name): name for name in network.state_dict()}
    for name, value in base:
        yield adapted[name], value
    yield from fresh_adapters(network, seed)


def fresh_adapters(network: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    shapes = {name: value.shape for name, value in network.named_parameters()}
    for name in filter(is_adapter, shapes):
        generator = torch.Generator().manual_seed(seed ^ zlib.crc32(name.encode()))
        bound = 1 / math.sqrt(shapes[name][1]) if ".lora_A." in name else 0
        yield name, torch.empty(shapes[name]).uniform_(-bound, bound, generator=generator)


def scale_adapters(network: nn.Module, strength: float) -> None:
    """Multiply the change that each adapter makes to its layer."""
    for name, value in network.named_parameters():
        if ".lora_B." in name:
            local(value).mul_(strength)


def forget_init(model: Any) -> None:
    """Keep a denoiser from opening `model.lora.init`, because trained adapters will take the place of its own."""
    if isinstance(lora := getattr(model.config, "lora", None), LoraConfig) and lora.init:
        model.config = model.config.model_copy(update={"lora": lora.model_copy(update={"init": None})})
