"""Where CUDA refuses a tensor from the host, and where it makes the host wait."""

import torch
from second_device.device.stream import place_in_source, stream

_READS = {"_local_scalar_dense", "equal"}
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "_index_put_impl_"}
# Beside element-wise operators, only these take a CPU tensor with no axes as a number.
_TAKE_NUMBERS = ("_foreach_", "_fused_", "fill_", "masked_fill", "index_fill", "floor_divide", "_index_put_impl_")


def check(op, name, args, kwargs, from_host):
    if name in _INDEXING:
        from_host = _check_indices(name, args, from_host)
    if from_host:
        takes_numbers = torch.Tag.pointwise in op.tags or name.startswith(_TAKE_NUMBERS)
        is_written = op._schema.is_mutable and any(args[0] is tensor for tensor in from_host)
        if is_written or not takes_numbers or any(tensor.ndim for tensor in from_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op} at {place_in_source()}")
    if name in _READS:
        stream.wait("a read of a value")
    elif name in _SHAPED_BY_VALUES or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        stream.wait(f"{name}, whose shape depends on values")
    elif name == "_grouped_mm" and args[0].dtype != torch.bfloat16:
        stream.wait("a grouped product that is not in bfloat16, and so loops on the host")


def _check_indices(name, args, from_host):
    """Gives the CPU tensors that are not indices."""
    source, indices = args[0], [index for index in args[1] if index is not None]
    if source.is_cpu:
        raise RuntimeError(f"A CPU tensor's indices must be on the same device, at {place_in_source()}")
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    if any(index.is_cpu for index in indices):
        stream.wait("indices from the host")
    elif masks and not (name != "index" and len(indices) == 1 and args[2].numel() == 1):  # That one is a masked fill.
        stream.wait("a mask, whose shape depends on values")
    return [tensor for tensor in from_host if not any(tensor is index for index in indices)]
