"""What a transformer's adapters start from: no change, or the one in `model.lora.init`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn

from halation.errors import HalationError, first_few
from halation.models.lora import LoraConfig, fresh_adapters, is_adapter, plain_name
from halation.models.wan.adapter_files import EXPERTS, AdapterFile, LowRank
from halation.models.wan.experts import LOW

if TYPE_CHECKING:
    from halation.models.wan.config import WanConfig


def starting_adapters(
    config: "WanConfig", component: str, transformer: nn.Module, seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Return them under the transformer's own names. A file is checked at once, before any is asked for."""
    tensors, lora = dict(fresh_adapters(transformer, seed)), config.lora
    try:
        layers = _fitting_layers(_file_for(config, component), transformer, lora) if lora.init else {}
    except HalationError as error:
        raise HalationError(f"model.lora.init: {error}") from error
    for layer, (down, up) in layers.items():
        # The ranks that the file lacks keep their random rows, so that they too can learn.
        tensors[f"{layer}.lora_A.default.weight"][: len(down)] = down
        tensors[f"{layer}.lora_B.default.weight"][:, : len(down)] = up / lora.scale
    return iter(tensors.items())


def _file_for(config: "WanConfig", component: str) -> AdapterFile:
    paths, has_experts = config.lora.init_files, LOW in config.open_pipeline().components
    trains_both = has_experts and config.expert == "both"
    if len(paths) == 2 and not trains_both:
        raise HalationError("it lists two files, and the run trains one transformer; name that one's file alone")
    file = AdapterFile(Path(paths[-1 if component == LOW else 0]).expanduser(), config.lora.scale)
    if has_experts and file.expert not in (None, EXPERTS[component]):
        remedy = "list two files, high noise first and then low" if trains_both else "check model.expert"
        raise HalationError(f"{file.path} is for the {file.expert} expert, not the {EXPERTS[component]} one; {remedy}")
    # In one name such a word may mean anything, as in "low_poly", but in a pair of names it tells the experts apart.
    words = [set(re.findall(r"(?<![a-z])(high|low)(?![a-z])", Path(path).stem.lower())) for path in paths]
    if words == [{"low"}, {"high"}]:
        raise HalationError(f"by their names, {paths[0]} and {paths[1]} are swapped; list the high-noise file first")
    return file


def _layer_shapes(transformer: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of each layer's own weight."""
    weights = ((plain_name(name), value) for name, value in transformer.named_parameters() if not is_adapter(name))
    return {name.removesuffix(".weight"): (*value.shape,) for name, value in weights if name.endswith(".weight")}


def _fitting_layers(file: AdapterFile, transformer: nn.Module, lora: LoraConfig) -> dict[str, LowRank]:
    layers = file.layers(shapes := _layer_shapes(transformer))
    for layer, (down, up) in layers.items():
        if (found := (len(up), down.shape[1])) != shapes[layer]:
            raise HalationError(
                f"{file.path} is an adapter of another model: its {layer} is {[*found]}, and this model's is "
                f"{[*shapes[layer]]}; name the model that it was trained on as model.pretrained"
            )
    if outside := [layer for layer in layers if not layer.startswith("blocks.")]:
        raise HalationError(
            f"{file.path} adapts {first_few(outside, 3)}, and only the blocks' layers can be trained; merge it into "
            "the base, and name the result as model.pretrained"
        )
    if idle := [layer for layer in layers if not hasattr(transformer.get_submodule(layer), "lora_A")]:
        endings = sorted({layer.split(".", 2)[2] for layer in idle})
        raise HalationError(
            f"{file.path} adapts layers that the run does not; add {', '.join(endings)} to model.lora.targets, or "
            "remove that key"
        )
    if (rank := max(len(down) for down, _ in layers.values())) > (lora.rank or 0):
        raise HalationError(f"{file.path} has rank {rank}, above the run's {lora.rank}; set model.lora.rank={rank}")
    return layers
