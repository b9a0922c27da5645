"""What this machine can do."""

import sysconfig
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

import torch

from halation.errors import HalationError


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def computes_in(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device has instructions for `dtype`. Emulated 16-bit floats are far slower than float32."""
    if dtype.itemsize > 2:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        flags = ("avx512_bf16", "amx_bf16", "bf16") if dtype == torch.bfloat16 else ("avx512_fp16", "fp16_arith")
        # Only oneDNN's convs use them.
        return torch.backends.mkldnn.is_available() and any(map(torch.cpu.get_capabilities().get, flags))
    return True


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the device has it, and float32 elsewhere."""
    if name == "auto":
        return torch.bfloat16 if computes_in(torch.bfloat16, device) else torch.float32
    return getattr(torch, name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_taken(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """cuDNN rounds the inputs of a float32 conv to 10 bits unless it is told not to."""
    cudnn = torch.backends.cudnn
    if device.type != "cuda":
        return nullcontext()
    return cudnn.flags(cudnn.enabled, cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False)


def missing_for_compile(device: torch.device) -> str | None:
    """What torch.compile needs and this machine lacks."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return "a C++ compiler (install g++, or name one in CXX)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (install python3-dev)"
    if device.type == "cuda" and find_spec("triton") is None:
        return "Triton (pip install triton)"
    return None


def require_compiler(device: torch.device, wanted_by: str) -> None:
    if missing := missing_for_compile(device):
        raise HalationError(f"{wanted_by} needs {missing}")
