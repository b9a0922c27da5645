"""How far diffusers, given an export, is from our network."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halation.flops.wan import TEXT_TOKENS
from halation.models.pipeline import Pipeline

ADAPTER_FILE = "pytorch_lora_weights.safetensors"


@torch.no_grad()
def export_error(network: Any, base: Pipeline, folder: Path, adapter: bool) -> float:
    """The relative L2 distance between the outputs, in float32. diffusers' transformer stays on the CPU."""
    sizes, generator = network.config, torch.Generator().manual_seed(0)
    inputs = (
        torch.randn(1, sizes.in_channels, 2, 4, 6, generator=generator),
        torch.tensor([600.0]),
        torch.randn(1, TEXT_TOKENS, sizes.text_dim, generator=generator),
    )
    weights: dict[str, Tensor] = {name: value.float() for name, value in network.named_parameters()}
    ours = torch.func.functional_call(network, weights, tuple(each.to(network.device) for each in inputs)).sample.cpu()
    del weights
    theirs = _load(base, folder, adapter)(*inputs).sample
    return float((theirs - ours).norm() / ours.norm())


def _load(base: Pipeline, folder: Path, adapter: bool) -> Any:
    import diffusers

    library: Any = diffusers
    weights = base.fetch("transformer") if adapter else folder / "transformer"
    transformer = library.WanTransformer3DModel.from_pretrained(weights, dtype=torch.float32, use_safetensors=True)
    if adapter:
        others = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
        library.WanPipeline(transformer=transformer, **others).load_lora_weights(str(folder), weight_name=ADAPTER_FILE)
    return transformer
