"""Timing several forms of the same work in turns, so that a machine whose speed drifts treats them alike."""

import copy
import statistics

import diffusers
import torch
from oracles import diffusers_vae

from halation.devices import computes_in, default_device, seconds_taken
from halation.geometry import WAN21, WAN22

DEVICE = default_device()
PEERS = ["eager", "channels-last", "compiled", "channels-last+compiled"]

torch.backends.cudnn.allow_tf32 = False  # or float32 would be TF32 for diffusers alone
torch._dynamo.config.recompile_limit = 64  # or diffusers' later chunk variants would run uncompiled


def full_size_vae(version):
    shape = {"2.1": WAN21, "2.2": WAN22}[version]
    return diffusers_vae(version, shape.width, shape.latent_channels, decoder_base_dim=shape.decoder_width).to(DEVICE)


def peer_vae(vae, form, dtype):
    vae = torch.nn.Module.to(copy.deepcopy(vae), dtype)
    if "channels-last" in form:
        for conv in vae.modules():
            if isinstance(conv, torch.nn.Conv2d | torch.nn.Conv3d):
                conv.to(memory_format=torch.channels_last_3d if conv.weight.ndim == 5 else torch.channels_last)
    if "compiled" in form:
        vae.encoder.compile(dynamic=False)
        vae.decoder.compile(dynamic=False)
    return vae


def print_setting(work, dtype):
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{cpu}, {torch.get_num_threads()} threads"
    print(f"\n{work}, {dtype}\n{machine}; torch {torch.__version__}, diffusers {diffusers.__version__}")
    if not computes_in(dtype, DEVICE):
        print("This device has no instructions for that dtype. Halation's tokenizer computes in float32 here, so the")
        print("ratios and errors say nothing of a device that has them.")


def print_race(forms, rounds, columns):
    """`forms` have been warmed up. `columns` maps further headings to each form's entry."""
    times = {name: [] for name in forms}
    for _ in range(rounds):
        for name, work in forms.items():
            times[name].append(seconds_taken(work, DEVICE))
    print_times(times, columns)


def print_times(times, columns):
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    best_peer = min(seconds for name, seconds in medians.items() if name.startswith("diffusers"))
    rows = [["Form", "Median, s", "Range, s", "Against the fastest peer", *columns], ["---"] * (4 + len(columns))]
    for name, seconds in times.items():
        timing = [f"{medians[name]:.3f}", f"{min(seconds):.3f}-{max(seconds):.3f}", f"{best_peer / medians[name]:.2f}x"]
        rows.append([name, *timing, *(column[name] for column in columns.values())])
    print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)
