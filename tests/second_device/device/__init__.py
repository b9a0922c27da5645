"""A device that computes on the CPU and behaves as CUDA does. It cannot be removed, so install it in a child."""

import torch
from second_device.device import autocast, copies, kernels, module
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "second"
_libraries = []  # A library takes its kernels with it when it is collected.


def install():
    _setup_privateuseone_for_python_backend(NAME, module)
    _libraries.extend([aten := torch.library.Library("aten", "IMPL"), every := torch.library.Library("_", "IMPL")])
    kernels.register(aten)
    copies.register(aten)
    autocast.register(aten, every)
    # On a thread of its own, a backward pass would not show which line had asked for it.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME)
