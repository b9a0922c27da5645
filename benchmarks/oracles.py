"""What the benchmarks and the tests measure against: diffusers' VAE, and PyTorch's own counts."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

WAN22_OPTIONS = {
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def random_pixels(batch, frames, height=32, width=32):
    return torch.rand(batch, 3, frames, height, width, generator=torch.Generator().manual_seed(frames)) * 2 - 1


def diffusers_vae(version, width=8, channels=4, **options):
    """Every parameter is random, because gains of one and biases of zero hide mistakes."""
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    vae = AutoencoderKLWan(
        base_dim=width,
        z_dim=channels,
        latents_mean=torch.randn(channels).mul(0.1).tolist(),
        latents_std=torch.rand(channels).add(0.5).tolist(),
        **({"decoder_base_dim": 12, **WAN22_OPTIONS} if version == "2.2" else {}) | options,
    )
    for name, parameter in vae.requires_grad_(False).named_parameters():
        if name.endswith("gamma"):
            parameter.uniform_(0.5, 1.5)
    return vae.eval()


def _statistics(vae):
    return (
        torch.tensor(vae.config[key], device=vae.device).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
    )


def diffusers_encode(vae, pixels):
    mean, std = _statistics(vae)
    return (vae.encode(pixels).latent_dist.mean - mean) / std


def diffusers_decode(vae, latents):
    mean, std = _statistics(vae)
    return vae.decode((latents * std + mean).to(latents.dtype)).sample


def counted_flops(work):
    """PyTorch's count. It sees attention only in the math backend."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def peak_bytes(work):
    """The most memory that `work` held at once, its result aside."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = work()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return int(changes.cumsum(0).max()) - result.nbytes


class WideAccumulation(torch.overrides.TorchFunctionMode):
    """A bfloat16 conv as hardware does it, with sums in float32, at a speed that any CPU can bear."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.conv2d, torch.conv3d):
            return function(*(arg.float() if torch.is_tensor(arg) else arg for arg in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})
