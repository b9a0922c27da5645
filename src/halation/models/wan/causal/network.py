"""The forward pass of a block-causal Wan: on a whole clip, beside its clean copy, or on one block after a cache."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halation.errors import HalationError
from halation.models.causal.config import CausalConfig
from halation.models.wan.block import BlockInputs
from halation.models.wan.causal.block import Copies, Copy
from halation.models.wan.causal.positions import turns_at
from halation.models.wan.causal.sight import Cuts, Heads, Sight
from halation.models.wan.network import PATCH, Velocity, embed_patches, head, token_groups
from halation.models.wan.text_keys import log_weights
from halation.parallel.sequence import SequenceGroup


class KVCache:
    """Each layer's keys and values of the last block that was kept, and of all that this block saw."""

    def __init__(self) -> None:
        self.frames = 0  # the latent frames so far
        self.layers: dict[int, Heads] = {}
        self.shape: torch.Size | None = None  # of a block


class CausalCall(NamedTuple):
    """What a call of the network takes beyond diffusers' arguments."""

    causal: CausalConfig | None = None  # None makes the clip one block, as it is in an ordinary Wan.
    clean: Tensor | None = None  # for teacher forcing, in the shape of the noisy latents
    cache: KVCache | None = None
    keeps: bool = False  # whether the block joins the cache
    is_read: bool = True  # whether the velocity is wanted
    switches: Sequence[int] = (0,)  # the frame at which each prompt begins
    cuts: Cuts = ((),)
    sequence: SequenceGroup = SequenceGroup()
    is_text_cut: bool = False


_PLAIN_CALL = CausalCall()


def causal_forward(
    network: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_image: Tensor | None = None,
    return_dict: bool = True,
    attention_kwargs: dict[str, Any] | None = None,
    call: CausalCall = _PLAIN_CALL,
    blocks: Iterable[Any] | None = None,
) -> Velocity:
    """`timestep` is [B] or [B, frames], and the text [B, keys, width] or [B, prompts, keys, width]."""
    clips, text, cache = hidden_states, encoder_hidden_states, call.cache
    causal, timesteps = call.causal or CausalConfig(frames_per_block=clips.shape[2]), timestep.reshape(len(clips), -1)
    if cache and cache.shape and cache.shape != clips.shape:
        raise HalationError(f"the cache holds blocks of the shape {[*cache.shape]}, not {[*clips.shape]}")
    # Nothing reads the last clean block.
    pasts = [] if call.clean is None else [call.clean[:, :, : -causal.frames_per_block]]
    pasts, count = [each for each in pasts if each.shape[2]], timesteps.shape[1]
    timesteps = torch.nn.functional.pad(timesteps, (0, len(pasts)))
    embedded, time, flat, pictures = network.condition_embedder(
        timesteps.flatten(), text.flatten(1, -2), encoder_hidden_states_image, timesteps.shape[1]
    )
    time, x, copies = time.unflatten(2, (6, -1)), [], []
    for latents, times in (*((each, time[:, count:]) for each in pasts), (clips, time[:, :count])):
        total = latents[0, 0].numel() // PATCH**2
        own = call.sequence.own(total)
        x.append(embed_patches(network, latents, own))
        turns, prompted, sight = _laid_out(network, causal, call, latents, own)
        weights = log_weights(text.shape[-2], x[0]) if call.is_text_cut else None
        groups = token_groups(own, total, times.shape[1], clips.device)
        inputs = BlockInputs(times, groups, turns, flat, weights, pictures, call.sequence, total, None)
        copies.append(Copy(inputs, prompted, sight, True))
    tokens, layers = tuple(x), list(network.blocks if blocks is None else blocks)
    del x
    for layer, block in enumerate(layers):
        if block is layers[-1]:
            copies = [copy._replace(is_read=call.is_read and copy is copies[-1]) for copy in copies]
        tokens, window = block(tokens, Copies(copies, cache.layers.get(layer) if cache else None, call.keeps))
        if cache and call.keeps:
            cache.layers[layer] = window
    if cache and call.keeps:
        cache.frames, cache.shape = cache.frames + clips.shape[2], clips.shape
    if not call.is_read:
        return Velocity(clips.new_empty(0))
    return head(network, tokens[-1], embedded[:, :count], copies[-1].inputs, clips.shape)


def _laid_out(
    network: Any, causal: CausalConfig, call: CausalCall, latents: Tensor, own: slice
) -> tuple[Tensor, tuple[int, ...], Sight]:
    """Return the positions of a copy's tokens on this rank, how many of them each prompt has, and what they see."""
    first, (_, _, count, height, width) = call.cache.frames if call.cache else 0, latents.shape
    frames, grid, features = (
        range(first, first + count),
        (height // PATCH, width // PATCH),
        network.rope.attention_head_dim,
    )
    cuts = call.cuts if len(set(call.cuts)) > 1 else call.cuts[:1]
    times = [[frame + causal.shot_offset * bisect_right(each, frame) for frame in frames] for each in cuts]
    edges = (min(max(frame * grid[0] * grid[1], own.start), own.stop) for frame in (*call.switches, count))
    return (
        turns_at(times, grid, features, latents.device)[:, own],
        tuple(stop - start for start, stop in pairwise(edges)),
        Sight(causal, frames, cuts, grid[0] * grid[1], features, latents.device),
    )
