"""diffusers' transformer, built from a pipeline's config and made ready for our trainer."""

import math
from typing import Any

import torch
from torch import nn

from halation.errors import HalationError, first_line, require_extra
from halation.flops.wan import WanShape
from halation.models.lora import LoraConfig, add_lora, is_adapter
from halation.models.pipeline import KEY, Pipeline

TIMESTEPS = 1000  # The network is told sigma times this.


def build_network(pipeline: Pipeline, lora: LoraConfig, precision: torch.dtype, device: torch.device) -> Any:
    """A `WanTransformer3DModel` whose weights are on the meta device."""
    _check_supported(pipeline)
    require_extra("diffusers", "diffusers")
    from diffusers import WanTransformer3DModel

    stored = pipeline.config("transformer")
    try:
        with torch.device("meta"):
            network: Any = WanTransformer3DModel.from_config(stored)
    except (TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise HalationError(
            f"{KEY}: diffusers cannot build transformer/config.json of {pipeline.source}: {first_line(error)}"
        ) from error
    _pin_rotary_tables(network, device)
    # Wan was trained with this part in float32, and diffusers samples with it so.
    embedder = network.condition_embedder.time_embedder
    embedder.forward = torch.autocast(device.type, enabled=False)(embedder.forward)
    if lora.rank:
        layers = network.blocks.named_modules(prefix="blocks")
        add_lora(network, lora, [name for name, layer in layers if isinstance(layer, nn.Linear)], precision)
        for name, parameter in network.named_parameters():
            if not is_adapter(name) and set(name.split(".")).isdisjoint(network._keep_in_fp32_modules):
                parameter.data = parameter.data.to(precision)
    return network


def shape_of(network: Any, lora: LoraConfig) -> WanShape:
    sizes = network.config
    return WanShape(
        width=sizes.num_attention_heads * sizes.attention_head_dim,
        depth=sizes.num_layers,
        ffn_width=sizes.ffn_dim,
        text_width=sizes.text_dim,
        time_features=sizes.freq_dim,
        patch_features=sizes.in_channels * math.prod(sizes.patch_size),
        lora_rank=lora.rank or 0,
        adapted=frozenset(name.partition(".lora_")[0] for name in network.state_dict() if is_adapter(name)),
    )


def scheduler_shift(pipeline: Pipeline) -> float:
    settings = pipeline.config("scheduler", "scheduler_config.json")
    shift = settings.get("flow_shift", settings.get("shift"))  # UniPC's name for it, then Euler's
    if not isinstance(shift, int | float) or not 0 < shift < math.inf:
        raise HalationError(f"{KEY}: the scheduler of {pipeline.source} has no flow_shift above 0; set model.shift")
    return float(shift)


def _check_supported(pipeline: Pipeline) -> None:
    if pipeline.kind != "wan":
        raise HalationError(f"{KEY}: {pipeline.source} is not a Wan model; set model.kind={pipeline.kind}")
    sizes = pipeline.config("transformer")
    channels, patch = sizes.get("in_channels", 16), sizes.get("patch_size", [1, 2, 2])
    faults = {
        "has two transformers, as Wan 2.2 A14B does": "transformer_2" in pipeline.components,
        "is conditioned on a CLIP image, as Wan 2.1 I2V is": sizes.get("image_dim") or sizes.get("added_kv_proj_dim"),
        "takes channels of conditioning beside its latents": channels != (sizes.get("out_channels", 16) or channels),
        f"has patches of {patch}, not of [1, 2, 2]": patch != [1, 2, 2],
    }
    for fault, found in faults.items():
        if found:
            raise HalationError(
                f"{KEY}: {pipeline.source} {fault}, which is not supported; use Wan 2.1 T2V or Wan 2.2 TI2V-5B"
            )


def _pin_rotary_tables(network: Any, device: torch.device) -> None:
    """As buffers they would be wiped by `to_empty`, and no checkpoint holds them. As plain attributes they stay."""
    rope = network.rope
    for name, table in type(rope)(rope.attention_head_dim, rope.patch_size, rope.max_seq_len).named_buffers():
        delattr(rope, name)
        setattr(rope, name, table.to(device))
