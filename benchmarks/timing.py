"""The device, the shapes and the peers' forms, which the benchmarks share."""

import copy
from typing import NamedTuple

import diffusers
import torch
from oracles import diffusers_vae

from halation.devices import computes_in, default_device
from halation.geometry import WAN21, WAN22

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
PEERS = ["eager", "channels-last", "compiled", "channels-last+compiled"]
DTYPES, DEFAULT_DTYPE = ["float32", "bfloat16"], "bfloat16" if ON_GPU else "float32"

torch.backends.cudnn.allow_tf32 = False  # or float32 would be TF32 for diffusers alone


class Shape(NamedTuple):
    count: int  # frames of a clip, or pictures of a batch
    width: int
    height: int

    def __str__(self):
        return f"{self.count} x {self.width}x{self.height}"


def shape(text):
    return Shape(*map(int, text.split("x")))


def full_size_vae(version, decoder_width=None):
    sizes = {"2.1": WAN21, "2.2": WAN22}[version]
    decoder = {"decoder_base_dim": decoder_width or sizes.decoder_width}
    with DEVICE:
        return diffusers_vae(version, sizes.width, sizes.latent_channels, **decoder)


def favour_peer():
    """Settings for a peer's process. Halation runs with PyTorch's defaults, as it does for its users."""
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # or diffusers' later chunk variants would run uncompiled


def convs_of(module):
    return [layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d)]


def lay_out(module, form):
    for conv in convs_of(module) if "channels-last" in form else ():
        conv.to(memory_format=torch.channels_last_3d if conv.weight.ndim == 5 else torch.channels_last)
    return module


def peer_vae(vae, form, dtype):
    favour_peer()
    vae = lay_out(torch.nn.Module.to(copy.deepcopy(vae), dtype), form)
    for half in (vae.encoder, vae.decoder) if "compiled" in form else ():
        half.compile(dynamic=False)
    return vae


def with_update(network, backward):
    """A training step: `backward`, clipping, and fused AdamW."""
    parameters = [value for value in network.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0, fused=True)

    def step():
        backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def autocast(dtype):
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def setting():
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
    machine = f"{cpu}, {torch.get_num_threads()} threads"
    if ON_GPU:
        machine = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{machine}; torch {torch.__version__}, diffusers {diffusers.__version__}"


def print_setting(work, dtype):
    print(f"\n{work}, {dtype}\n{setting()}")
    if not computes_in(dtype, DEVICE):
        print("This device has no instructions for that dtype. Halation's tokenizer computes in float32 here, so the")
        print("ratios and errors say nothing of a device that has them.")
