"""Teacher forcing the plain way: diffusers' own Wan blocks on both copies of a clip, under a dense mask."""

from contextlib import ExitStack

import torch


def frame_mask(frames, block, window=None, sink=0):
    """[2 frames, 2 frames], with the clean copy first: whether a query's frame sees a key's."""
    query, key = torch.arange(frames)[:, None], torch.arange(frames)[None]
    end = (query // block + 1) * block
    own, earlier = key // block == query // block, key < end - block
    if window:
        earlier &= (end <= window) | (key < sink) | (key >= end - window + sink)
    return torch.cat([torch.cat([earlier | own, own & False], 1), torch.cat([earlier, own], 1)])


def dense_teacher_forced(transformer, noisy, clean, timesteps, text, seen, positions=None):
    """`seen` is a `frame_mask`, `text` is [B,L,D] or [B,blocks,L,D], and `positions` are the frames' times."""
    batch, _, frames, height, width = noisy.shape
    each, device = height * width // 4, noisy.device
    positions = list(positions or range(frames))
    tables = transformer.rope(noisy.new_empty(1, 1, max(positions) + 1, height, width))
    rope = [table.unflatten(1, (-1, each))[:, positions * 2].flatten(1, 2) for table in tables]
    x = transformer.patch_embedding(torch.cat([clean, noisy], 2)).flatten(2).transpose(1, 2)
    times = torch.cat([timesteps * 0, timesteps], 1).flatten()
    embedded, time, context, _ = transformer.condition_embedder(times, text.flatten(1, -2), None, 2 * frames)
    embedded, time = embedded.repeat_interleave(each, 1), time.unflatten(2, (6, -1)).repeat_interleave(each, 1)
    masks = {"attn1": seen.to(device).repeat_interleave(each, 0).repeat_interleave(each, 1)}
    if text.ndim == 4:
        own = torch.eye(prompts := text.shape[1], dtype=torch.bool, device=device)
        masks["attn2"] = (
            own.repeat_interleave(frames // prompts * each, 0).repeat_interleave(text.shape[2], 1).repeat(2, 1)
        )
    with ExitStack() as hooks:
        for block in transformer.blocks:
            for name, mask in masks.items():
                layer = block.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, mask=mask: (*x[:2], mask, *x[3:])))
            x = block(x, context, time, rope)
    shift, scale = (transformer.scale_shift_table[None] + embedded[:, frames * each :, None]).unbind(2)
    x = transformer.proj_out(transformer.norm_out(x[:, frames * each :].float()) * (1 + scale) + shift)
    return (
        x.view(batch, frames, height // 2, width // 2, 2, 2, -1).permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)
    )
