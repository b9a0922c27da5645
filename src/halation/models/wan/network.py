"""diffusers' transformer, built from a pipeline's config and given our blocks and forward pass."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halation.errors import HalationError, first_line, require_extra
from halation.models.tokens import unpatchify
from halation.models.wan.block import BlockInputs, KeptKeys
from halation.models.wan.files import WanFiles
from halation.models.wan.passes import modulate
from halation.models.wan.text_keys import log_weights
from halation.parallel.sequence import SequenceGroup
from halation.pretrained.pipeline import KEY

TIMESTEPS = 1000  # The network is told sigma times this.
PATCH = 2


class Call(NamedTuple):
    """What a call of the network takes beyond diffusers' arguments."""

    sequence: SequenceGroup = SequenceGroup()  # The output is zero at the tokens of the other ranks.
    is_text_cut: bool = False  # whether the text's last two rows stand for all of its padding
    kept: KeptKeys | None = None


_PLAIN_CALL = Call()


class Velocity(NamedTuple):
    sample: Tensor  # [B,C,T,H,W]


def build_transformer(
    pipeline: WanFiles,
    component: str,
    device: torch.device,
    block: Callable[[Any], nn.Module],
    forward: Callable[..., Velocity],
) -> Any:
    """Return a `WanTransformer3DModel` whose weights are on the meta device."""
    _check_supported(pipeline, component)
    require_extra("diffusers", "diffusers")
    from diffusers import WanTransformer3DModel
    from diffusers.utils import apply_lora_scale

    stored = pipeline.config(component)
    try:
        with torch.device("meta"):
            network: Any = WanTransformer3DModel.from_config(stored)
    except (TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise HalationError(
            f"{KEY}: diffusers cannot build {component}/config.json of {pipeline.source}: {first_line(error)}"
        ) from error
    rope = network.rope  # No checkpoint holds its tables, so they are made again with values.
    network.rope = type(rope)(rope.attention_head_dim, rope.patch_size, rope.max_seq_len)
    # Wan was trained with this part in float32, and diffusers samples with it so.
    embedder = network.condition_embedder.time_embedder
    embedder.forward = torch.autocast(device.type, enabled=False)(embedder.forward)
    network.blocks = nn.ModuleList(map(block, network.blocks))
    network.forward = partial(apply_lora_scale("attention_kwargs")(forward), network)
    return network


def plain_forward(
    network: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_image: Tensor | None = None,
    return_dict: bool = True,
    attention_kwargs: dict[str, Any] | None = None,
    call: Call = _PLAIN_CALL,
) -> Velocity:
    """It takes diffusers' arguments, and its result serves both as diffusers' record and as its tuple.

    `timestep` is [B], or [B, groups] for equal runs of the tokens, such as frames.
    """
    clips, timesteps, text, pictures = hidden_states, timestep, encoder_hidden_states, encoder_hidden_states_image
    cos, sin = network.rope(clips)  # [1, tokens, 1, features of a head], with each angle twice
    total, count = cos.shape[1], timesteps.numel() // len(clips)
    own = call.sequence.own(total)
    turns = torch.stack([cos[:, own, :, ::2], sin[:, own, :, ::2]], dim=4).float()
    groups, x = token_groups(own, total, count, clips.device), embed_patches(network, clips, own)
    embedded, time, text, pictures = network.condition_embedder(timesteps.flatten(), text, pictures, count)
    weights = log_weights(text.shape[1], x) if call.is_text_cut else None
    shared = BlockInputs(
        time.unflatten(2, (6, -1)), groups, turns, text, weights, pictures, call.sequence, total, call.kept
    )
    for block in network.blocks:
        x = block(x, shared)
    return head(network, x, embedded, shared, clips.shape)


def embed_patches(network: Any, clips: Tensor, own: slice) -> Tensor:
    return network.patch_embedding(clips).flatten(2)[:, :, own].transpose(1, 2).contiguous()


def token_groups(own: slice, total: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(own.start, own.stop, device=device)[None] // (total // count)


def head(network: Any, x: Tensor, embedded: Tensor, shared: BlockInputs, shape: torch.Size) -> Velocity:
    """`embedded` has the timesteps, [B, groups, width], and `shape` is that of the latents."""
    table, own = network.scale_shift_table[:, None].float() + embedded[:, :, None], shared.sequence.own(shared.total)
    shift, scale = (table[:, shared.groups[0]] if shared.sequence.group and table.shape[1] > 1 else table).unbind(2)
    x = network.proj_out(modulate(x, 1 + scale, shift, network.norm_out.eps))
    padded = F.pad(x, (0, 0, own.start, shared.total - own.stop))
    return Velocity(unpatchify(padded, (x.shape[2] // PATCH**2, *shape[2:]), PATCH))


def default_shift(pipeline: WanFiles) -> float:
    if pipeline.variant:
        return pipeline.variant.shift
    settings = pipeline.config("scheduler", "scheduler_config.json")
    shift = settings.get("flow_shift", settings.get("shift"))  # UniPC's name for it, then Euler's
    if not isinstance(shift, int | float) or not 0 < shift < math.inf:
        raise HalationError(f"{KEY}: the scheduler of {pipeline.source} has no flow_shift above 0; set model.shift")
    return float(shift)


def expert_boundary(pipeline: WanFiles) -> float | None:
    if not (pipeline.variant and pipeline.variant.boundary):
        return None
    boundary = pipeline.index.get("boundary_ratio")
    if not isinstance(boundary, float) or not 0 < boundary < 1:
        raise HalationError(
            f"{KEY}: {pipeline.source} has two experts, but the boundary_ratio in its model_index.json is {boundary}; "
            f"Wan's is {pipeline.variant.boundary}"
        )
    return boundary


def _check_supported(pipeline: WanFiles, component: str) -> None:
    if pipeline.kind != "wan":
        raise HalationError(f"{KEY}: {pipeline.source} is not a Wan model; set model.kind={pipeline.kind}")
    if (patch := pipeline.config(component).get("patch_size", [1, 2, 2])) != [1, 2, 2]:
        raise HalationError(f"{KEY}: {pipeline.source} has patches of {patch}, not of [1, 2, 2]; use a Wan variant")
