"""FSDP2, applied to a plain network from outside, and access to the rows of a weight that this rank holds."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor


def shard(
    network: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh, precision: torch.dtype = torch.float32
) -> None:
    """Gradients are averaged over all ranks, in float32."""
    # Blocks are gathered in the run's precision. FSDP frees what it gathers, but would not free autocast's copies.
    narrow = precision != torch.float32 and mesh.size(1) > 1
    policy = MixedPrecisionPolicy(
        precision if narrow else None, torch.float32 if narrow else None, cast_forward_inputs=False
    )
    mesh = mesh if mesh.size(0) > 1 else mesh["shard"]
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    # Left to itself the root stays whole after a pass with no backward, with weights that go stale.
    fully_shard(network, mesh=mesh, reshard_after_forward=True)


def set_last_micro_batch(network: nn.Module, is_last: bool) -> None:
    """The copies of the weights, which may lie on different nodes, exchange gradients once a step."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(is_last)


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """This rank's rows, sharing their memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def own_rows(tensor: Tensor) -> range:
    """Each rank has as many as the first, until they run out."""
    if not isinstance(tensor, DTensor):
        return range(len(tensor))
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size(mesh.ndim - 1))
    return range(len(tensor))[mesh.get_local_rank(mesh.ndim - 1) * each :][:each]


def take_rows(target: Tensor, value: Tensor) -> None:
    rows = own_rows(target)
    local(target).copy_(value[rows.start : rows.stop])


def fill(network: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Take this rank's rows of each whole tensor, one tensor at a time."""
    targets = network.state_dict()
    for name, value in weights:
        take_rows(targets.pop(name), value)
    assert not targets, f"no initial value for {list(targets)}"


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
