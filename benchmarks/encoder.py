"""Time the full-size Wan encoder beside diffusers' eager, channels-last and compiled forms.

Every form gets the same random weights and pixels, and the forms take turns within each round, so that a machine
whose speed drifts treats them alike. Errors are relative L2 distances from diffusers' eager float32 result.
"""

import argparse
import copy
import statistics
import tempfile
import time

import diffusers
import torch

import halation
from halation.devices import computes_in, default_device, synchronize
from halation.flops import compute_wan_vae_encoder_flops
from halation.geometry import WAN21, WAN22, parse_size

SHAPES = {"2.1": WAN21, "2.2": WAN22}
WAN22_CONFIG = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}


def random_vae(version):
    channels = SHAPES[version].latent_channels
    config = WAN22_CONFIG if version == "2.2" else {}
    vae = diffusers.AutoencoderKLWan(z_dim=channels, latents_mean=[0] * channels, latents_std=[1] * channels, **config)
    for name, parameter in vae.requires_grad_(False).named_parameters():
        if name.endswith("gamma"):
            parameter.uniform_(0.5, 1.5)
    return vae.eval()


def peer(vae, dtype, *, channels_last, compiled):
    vae = torch.nn.Module.to(copy.deepcopy(vae), dtype)
    if channels_last:
        for conv in vae.modules():
            if isinstance(conv, torch.nn.Conv2d | torch.nn.Conv3d):
                conv.to(memory_format=torch.channels_last_3d if conv.weight.ndim == 5 else torch.channels_last)
    if compiled:
        vae.encoder.compile(dynamic=False)
    return lambda pixels: vae.encode(pixels).latent_dist.mean


def timed(encode, pixels):
    synchronize(pixels.device)
    start = time.perf_counter()
    latents = encode(pixels)
    synchronize(pixels.device)
    return time.perf_counter() - start, latents


def compare(vae, folder, pixels, dtype, rounds, chosen):
    reference = vae.encode(pixels).latent_dist.mean
    pixels = pixels.to(dtype)
    peers = {
        "eager": {"channels_last": False, "compiled": False},
        "channels-last": {"channels_last": True, "compiled": False},
        "compiled": {"channels_last": False, "compiled": True},
        "channels-last+compiled": {"channels_last": True, "compiled": True},
    }
    forms = {
        f"diffusers {name}": peer(vae, dtype, **options) for name, options in peers.items() if name in (chosen or peers)
    }
    forms["halation eager"] = halation.load_tokenizer(folder, dtype, pixels.device).encode
    forms["halation compiled"] = halation.load_tokenizer(folder, dtype, pixels.device).compile().encode

    first_calls, errors = {}, {}
    for name, encode in forms.items():
        first_calls[name], latents = timed(encode, pixels)
        errors[name] = float((latents.float() - reference).norm() / reference.norm())
    times = {name: [] for name in forms}
    for _ in range(rounds):
        for name, encode in forms.items():
            times[name].append(timed(encode, pixels)[0])

    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    best_peer = min(seconds for name, seconds in medians.items() if name.startswith("diffusers"))
    emulated = (
        "" if computes_in(dtype, pixels.device) else " (no instructions for it here: Halation computes in float32)"
    )
    print(f"\n{dtype}{emulated}\n")
    print(
        "| Form | Median, s | Range, s | Speed against the fastest peer | Error | First call, s |\n" + "|---" * 6 + "|"
    )
    for name, seconds in times.items():
        print(
            f"| {name} | {medians[name]:.3f} | {min(seconds):.3f}-{max(seconds):.3f} "
            f"| {best_peer / medians[name]:.2f}x | {errors[name]:.1e} | {first_calls[name]:.0f} |",
            flush=True,
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", choices=SHAPES, default="2.2")
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--size", type=parse_size, default="128x128")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", help="some of diffusers' forms, as the table names them; all by default")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # or the float32 reference would be TF32
    torch._dynamo.config.recompile_limit = 64  # or diffusers' later chunk variants would run uncompiled
    device = default_device()
    clip = (args.frames, args.size.height, args.size.width)
    pixels = torch.rand(1, 3, *clip, device=device) * 2 - 1
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{cpu}, {torch.get_num_threads()} threads"
    flops = compute_wan_vae_encoder_flops(1, *clip, SHAPES[args.version])
    print(f"Wan {args.version}, {args.frames} frames of {args.size}, {flops / 1e9:.0f} GFLOP")
    print(f"{machine}; torch {torch.__version__}, diffusers {diffusers.__version__}")

    vae = random_vae(args.version).to(device)
    with tempfile.TemporaryDirectory() as folder:
        vae.save_pretrained(folder)
        vae.decoder = torch.nn.Identity()  # spares each form a copy of it
        for dtype in args.dtypes:
            compare(vae, folder, pixels, getattr(torch, dtype), args.rounds, args.peers)


if __name__ == "__main__":
    main()
