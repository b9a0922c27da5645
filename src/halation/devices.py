"""What this machine can do."""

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
        return any(torch.cpu.get_capabilities().get(flag) for flag in flags)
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


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile has the C++ compiler that it needs on a CPU."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    if device.type == "cpu":
        try:
            get_cpp_compiler()
        except RuntimeError:
            return False
    return True


def require_compiler(device: torch.device, wanted_by: str) -> None:
    if not can_compile(device):
        raise HalationError(f"{wanted_by} needs a C++ compiler; install g++, name one in CXX, or run without it")
