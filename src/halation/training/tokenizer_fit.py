"""Training a small VAE, with the same steps that later encode and decode."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halation.devices import without_tf32
from halation.errors import HalationError
from halation.geometry import VAEShape
from halation.terminal import progress
from halation.tokenizer.layers import Attention, Conv, Downsample, ResidualBlock, Upsample
from halation.tokenizer.stream import ChunkPlan, Step, chunk_lengths, stream
from halation.tokenizer.vae import WanVAE
from halation.training.optimizer import Optimizer, OptimizerConfig
from halation.transfers import to_device

_KL_WEIGHT = 1e-3
_FIRST_LOG_VARIANCE = -5.0  # At 0 the posterior's noise would drown the first steps' latents.
_STATISTICS_BATCHES = 32

Stills = Callable[[int, int], bool]  # whether a step, of so many, takes single frames


def mostly_stills(step: int, steps: int) -> bool:
    return step <= 0.75 * steps or step % 2 == 1


class Measured(NamedTuple):
    mean: list[float]  # of each latent channel
    std: list[float]
    psnr: float  # dB, on the data that was fitted


def new_vae(shape: VAEShape) -> WanVAE:
    """A VAE that starts shallow and frame by frame, from where it learns fastest."""
    vae = WanVAE(shape)
    with torch.no_grad():
        for layer in vae.modules():
            if isinstance(layer, Conv):
                current = layer.weight[:, :, -1] if layer.lookback else layer.weight
                layer.weight.zero_()
                current.normal_(std=current[0].numel() ** -0.5)
        for layer in vae.modules():
            if isinstance(layer, ResidualBlock | Attention):
                nn.init.zeros_((layer.conv2 if isinstance(layer, ResidualBlock) else layer.proj).weight)
            if isinstance(layer, Downsample | Upsample) and layer.time_conv:
                # Keep a pair's last frame, or show a frame twice. Then what is learnt on stills holds for video too.
                taps = layer.time_conv.weight[:, :, -1, 0, 0]
                taps.copy_(torch.eye(taps.shape[1]).repeat(len(taps) // taps.shape[1], 1))
                layer.time_conv.bias.zero_()
        vae.quant_conv.bias[shape.latent_channels :] = _FIRST_LOG_VARIANCE
    return vae.channels_last()


def fit(vae: WanVAE, draw: Callable[[bool], Tensor], steps: int, lr: float, stills: Stills = mostly_stills) -> None:
    """Minimise the squared and absolute errors of the pixels, with a light KL term that keeps the latents smooth.

    `draw(stills)` gives a batch. Stills come first: they cost a third as much, and each frame is a different picture.
    """
    schedule = OptimizerConfig(
        lr=lr, betas=(0.9, 0.95), warmup_steps=steps // 20, decay_steps=steps, final_lr_ratio=0.02
    )
    optimizer = Optimizer(vae, schedule)
    with progress("Fitting the tokenizer", steps) as advance, without_tf32(vae.quant_conv.weight.device):
        for step in range(1, steps + 1):
            pixels = draw(stills(step, steps))
            mean, log_variance = _whole(vae.encode_step, pixels).chunk(2, dim=1)
            log_variance = log_variance.clamp(-30, 20)
            noise = to_device(torch.randn_like(mean, device="cpu"), mean.device)  # A seed then fits alike anywhere.
            error = _whole(vae.decode_step, mean + (log_variance / 2).exp() * noise) - pixels
            kl = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
            loss = (error.square() + error.abs()).mean() + _KL_WEIGHT * kl
            loss.backward()
            if optimizer.update(step, loss.detach()):
                raise HalationError(f"the tokenizer's loss is non-finite at step {step}; lower --lr")
            advance()


@torch.no_grad()
def measure(vae: WanVAE, draw: Callable[[bool], Tensor]) -> Measured:
    channels, errors = [], []
    for _ in range(_STATISTICS_BATCHES):
        pixels = draw(False)
        with without_tf32(pixels.device):
            latents = _whole(vae.encode_step, pixels)[:, : vae.shape.latent_channels]
            errors.append((_whole(vae.decode_step, latents).clamp(-1, 1) - pixels).square().mean())
        channels.append(latents.transpose(0, 1).flatten(1))
    std, mean = torch.std_mean(torch.cat(channels, dim=1), dim=1)
    psnr = float(10 * (4 / torch.stack(errors).mean()).log10())  # Pixels span 2.
    if math.isnan(psnr) or not std.isfinite().all():
        raise HalationError("the fitted tokenizer gives non-finite values; lower --lr")
    return Measured(mean.tolist(), std.clamp(min=1e-4).tolist(), psnr)


def _whole(step: Step, clip: Tensor) -> Tensor:
    lengths = chunk_lengths(clip.shape[2], longest=clip.shape[2])
    return torch.cat([stepped.output for stepped in stream(step, clip, lengths, ChunkPlan())], dim=2)
