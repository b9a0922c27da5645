"""Which parts of an OmniMoT get adapters, which are trained whole, and which are frozen."""

import torch
from torch import nn

from halation.flops.omni_mot_lora import Adapted
from halation.models.lora import add_lora, is_adapter
from halation.models.mot.block import Block
from halation.models.mot.config import MoTConfig
from halation.models.mot.language_model import LanguageModel
from halation.models.mot.network import HEAD_PREFIXES, OmniMoT
from halation.models.mot.published import Published


def adapt(network: OmniMoT, config: MoTConfig, base: Published | LanguageModel, base_dtype: torch.dtype) -> Adapted:
    """Actions mean something else in each dataset, so their projections are trained even where the base has them."""
    assert config.lora.rank
    add_lora(
        network, config.lora, _candidates(network, bool(config.lora.targets) and not config.freeze_und), base_dtype
    )
    in_use = (*network.shape.features, "time")
    heads = frozenset(head for head in in_use if head == "action" or not base.has(HEAD_PREFIXES[head]))
    for name, value in network.named_parameters():
        if name.startswith(tuple(HEAD_PREFIXES[head] for head in heads)):
            value.requires_grad_()
        elif name.startswith(("blocks.", "embed_tokens.", "lm_head.")) and value.ndim > 1 and not _stays_wide(name):
            value.data = value.data.to(base_dtype)
    layers = frozenset(name.partition(".lora_")[0] for name in network.state_dict() if is_adapter(name))
    return Adapted(config.lora.rank, layers, heads)


def _stays_wide(name: str) -> bool:
    return is_adapter(name) or ".gate." in name  # Routers compute in float32.


def _candidates(network: OmniMoT, with_und: bool) -> list[str]:
    """The linear layers that a loss reaches. Experts and their routers stay as they are."""
    parts: list[nn.Module] = []
    for block in network.blocks:
        assert isinstance(block, Block)
        parts += filter(None, block.gen)
        if with_und:
            parts += filter(None, block.und if block.updates_text else (block.und.key, block.und.value))
    linear = {layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear)}
    return [name for name, layer in network.named_modules() if layer in linear and not name.endswith(".gate")]
