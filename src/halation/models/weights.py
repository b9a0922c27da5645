"""Memory for a network that was built on the meta device, and its default initial weights."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from halation.errors import HalationError
from halation.models.lora import is_adapter
from halation.models.offload import offload_of

_UNSET_BYTE = 0xA5  # It stands for NaN in an integer or bool buffer.


def allocate(network: nn.Module, device: torch.device, base: nn.Module | None = None) -> None:
    """Give the weights empty memory, or on the meta device none. Buffers that no checkpoint holds keep their values.

    With `base`, a network like this one, all but the adapters lie in that one's memory.
    """
    saved = network.state_dict().keys()
    tables = {name: value for name, value in (base or network).named_buffers() if name not in saved}
    if lost := [name for name, value in tables.items() if value.is_meta]:
        raise HalationError(f"the buffer {lost[0]} is in no checkpoint and has no values; make it with device='cpu'")
    offload = offload_of(network)
    with offload.allocating(device, offload_of(base) if base else None) if offload else nullcontext():
        _share(network, base, device) if base else network.to_empty(device=device)
    for name, value in tables.items():
        owner, _, leaf = name.rpartition(".")
        setattr(network.get_submodule(owner), leaf, value if device.type == "meta" else value.to(device))


def _share(network: nn.Module, base: nn.Module, device: torch.device) -> None:
    for name, layer in network.named_modules():
        if is_adapter(f"{name}."):
            layer.to_empty(device=device, recurse=False)
    own = network.state_dict()
    frozen = {name: value for name, value in base.state_dict().items() if name in own and not is_adapter(name)}
    network.load_state_dict(frozen, strict=False, assign=True)


def default_weights(network: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Modules reset their parameters after their children have, so that a block may zero its own output layer."""
    allocate(network, torch.device("cpu"))
    state = network.state_dict()
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        for value in state.values():
            value.fill_(math.nan) if value.is_floating_point() else value.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
        network.apply(_reset)
    for name, value in network.state_dict().items():
        if (
            value.isnan().any()
            if value.is_floating_point()
            else (value.view(-1).view(torch.uint8) == _UNSET_BYTE).all()
        ):
            raise HalationError(f"{name} has no initial value; set it in a `reset_parameters` method of its module")
        yield name, value


def _reset(module: nn.Module) -> None:
    """PyTorch's own attention module has the second name."""
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
