"""Apply FSDP2 to a plain network from outside, and give access to the rows of a weight that this rank holds."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from halation.errors import HalationError


def shard(
    network: nn.Module,
    blocks: Iterable[nn.Module],
    mesh: DeviceMesh,
    precision: torch.dtype = torch.float32,
    kept_whole: Iterable[Tensor] = (),
) -> None:
    """Gradients are averaged over all ranks, in float32."""
    ignored: Any = set(kept_whole) or None
    # Blocks are gathered in the run's precision. FSDP frees what it gathers, but would not free autocast's copies.
    narrow = precision != torch.float32 and mesh.size(1) > 1
    policy = MixedPrecisionPolicy(
        precision if narrow else None, torch.float32 if narrow else None, cast_forward_inputs=False
    )
    mesh = mesh if mesh.size(0) > 1 else mesh["shard"]
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=ignored)
    # Left to itself the root stays whole after a pass with no backward, with weights that go stale.
    fully_shard(network, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)


def set_last_micro_batch(network: nn.Module, is_last: bool) -> None:
    """The copies of the weights, which may lie on different nodes, exchange gradients once a step."""
    if isinstance(network, FSDPModule):
        network.set_requires_all_reduce(is_last)


def on_all_ranks(holds: bool, network: nn.Module, device: torch.device) -> bool:
    """Return whether it holds on every rank that shares the network, all of which must make this call."""
    if not isinstance(network, FSDPModule):
        return holds
    flag = torch.full((), int(holds), device=device)
    torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN)
    return bool(flag)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows as a plain tensor that shares their memory."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def own_rows(tensor: Tensor) -> range:
    """Return the indices of this rank's rows. Each rank has as many as the first, until they run out."""
    if not isinstance(tensor, DTensor):
        return range(len(tensor))
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size(mesh.ndim - 1))
    return range(len(tensor))[mesh.get_local_rank(mesh.ndim - 1) * each :][:each]


def rows_to_save(tensor: Tensor, shard: int, shards: int) -> Tensor:
    """Every rank holds a buffer whole, but saves only its share, so that all tensors are stored alike."""
    if isinstance(tensor, DTensor) or not tensor.ndim:
        return local(tensor)
    each = -(-len(tensor) // shards)
    return tensor.detach()[shard * each :][:each]


def zeros_by_row(tensor: Tensor, columns: int) -> Tensor:
    """Return a float32 matrix with a row for each of this tensor's, sharded as it is."""
    zeros = torch.zeros(len(own_rows(tensor)), columns, device=tensor.device)
    if not isinstance(tensor, DTensor):
        return zeros
    shape = torch.Size((len(tensor), columns))
    return DTensor.from_local(zeros, tensor.device_mesh, tensor.placements, shape=shape, stride=(columns, 1))


def take_rows(target: Tensor, value: Tensor) -> None:
    rows = own_rows(target) if target.ndim else None
    local(target).copy_(value if rows is None else value[rows.start : rows.stop])


def fill(network: nn.Module, weights: Iterable[tuple[str, Tensor]], is_empty: Callable[[str], bool] = bool) -> None:
    """Take this rank's rows of each whole tensor, one tensor at a time. All whose name `is_empty` must be given.

    A layer that stores its weight in another form has an `encode_weight`, which turns the values into that.
    """
    targets, layers = network.state_dict(), dict(network.named_modules())
    for name, value in weights:
        target, (owner, _, leaf) = targets.pop(name), name.rpartition(".")
        encode = getattr(layers.get(owner), "encode_weight", None) if leaf == "weight" else None
        take_rows(target, encode(value) if encode else value)
    if missing := next(filter(is_empty, targets), None):
        raise HalationError(f"the model gives no initial value for {missing}")


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
