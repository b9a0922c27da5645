"""The tuned kernels: fused element-wise passes around Winograd products with prepacked weights.

Only the element-wise passes are compiled. They are small, and layers of one shape share them, so a new input shape
compiles in a fraction of the time that its whole graph would take.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from halation.tokenizer import kernels, winograd
from halation.tokenizer.kernels import Filter, Kernels, batch_as_frames, frames_as_batch
from halation.tokenizer.strategy import HEIGHT, Strategy, choose_strategy, output_length

# Room for 32 input shapes, each of which meets a pass in up to 64 forms over its layers and chunks.
_RECOMPILE_LIMIT = 32 * 64


def _compile(function: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=True)
    room = torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, accumulated_recompile_limit=_RECOMPILE_LIMIT)
    return wraps(function)(room(compiled))


def _transform_weights(weight: Tensor, strategy: Strategy) -> list[Tensor]:
    """The weights of every product, in the order that the products run."""
    weights = [weight]
    for axis, tile in strategy:
        weights = [part for whole in weights for part in winograd.transform_filter(whole, axis + 1, tile)]
    return [part.to(weight.dtype).contiguous(memory_format=torch.channels_last_3d) for part in weights]


class _Products:
    """The convs that a strategy leaves of a filter, with weights in the layout that the device reads fastest."""

    def __init__(self, conv: Filter, strategy: Strategy) -> None:
        self._conv, self._strategy = conv, strategy
        self._by_input: dict[torch.Size, list[Tensor]] = {}
        self._by_layout: dict[bytes, list[Tensor]] = {}
        weight = conv.weight
        self._packs = weight.is_cpu and torch.backends.mkldnn.is_available() and _onednn_has(weight.dtype)

    def run(self, index: int, x: Tensor, conv: Filter) -> Tensor:
        """Product number `index`. `conv` gives its shape, stride, padding and bias."""
        if not self._packs:
            if not self._by_layout:
                self._by_layout[b""] = _transform_weights(self._conv.weight, self._strategy)
            return kernels.convolve(x, conv._replace(weight=self._by_layout[b""][index]))
        flat = conv.weight.shape[2] == 1
        image = frames_as_batch(x) if flat else x.movedim(-1, 1)
        geometry = ((0, *conv.padding)[flat:], conv.stride[flat:], (1, 1, 1)[flat:], 1)
        if x.shape not in self._by_input:
            self._by_input[x.shape] = self._pack(image.shape, geometry, flat)
        weight = self._by_input[x.shape][index]
        y = torch.ops.mkldnn._convolution_pointwise(image, weight, conv.bias, *geometry, "none", [], "")
        return batch_as_frames(y, len(x)) if flat else y.movedim(1, -1)

    def _pack(self, input_shape: torch.Size, geometry: tuple[Any, ...], flat: bool) -> list[Tensor]:
        """oneDNN picks a layout for each input shape, and is very slow with another. Shapes that agree share a copy."""

        def pack(weight: Tensor) -> Tensor:
            return torch.ops.mkldnn._reorder_convolution_weight(
                weight[:, :, 0] if flat else weight, *geometry, input_shape
            )

        first, *others = _transform_weights(self._conv.weight, self._strategy)
        packed = pack(first)
        layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
        if layout not in self._by_layout:
            self._by_layout[layout] = [packed, *map(pack, others)]
        return self._by_layout[layout]


def _onednn_has(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class TunedKernels(Kernels):
    """For frozen weights: each filter is transformed and packed on its first use."""

    def __init__(self, dynamic: bool | None) -> None:
        self._activate = _compile(kernels.activate, dynamic)
        self._transform_data = _compile(winograd.transform_data, dynamic)
        self._transform_output = _compile(winograd.transform_output, dynamic)
        self._products: dict[tuple[int, torch.Size, Strategy], _Products] = {}

    def activate(self, x: Tensor, gain: Tensor | None, history: Tensor | None) -> Tensor:
        return kernels.activate(x, None, history) if gain is None else self._activate(x, gain, history)

    def convolve(self, x: Tensor, conv: Filter, residual: Tensor | None) -> tuple[Tensor, int]:
        strategy = choose_strategy(x, conv)
        key = (conv.weight.data_ptr(), conv.weight.shape, strategy)
        if key not in self._products:
            self._products[key] = _Products(conv, strategy)
        return self._nested(x, conv, residual, strategy, self._products[key], 0)

    def _nested(
        self, x: Tensor, conv: Filter, residual: Tensor | None, strategy: Strategy, products: _Products, index: int
    ) -> tuple[Tensor, int]:
        """Split off the strategy's first axis. Going depth first keeps each inner level's tensors in the cache."""
        if not strategy:
            y = products.run(index, x, conv)
            return y if residual is None else y.add_(residual), conv.flops(y)
        axis, tile = strategy[0]
        padding = (0 if axis == HEIGHT else conv.padding[0], conv.padding[1])
        inner = Filter(conv.weight.narrow(axis + 1, 0, 1), None, conv.stride, padding)
        parts = self._transform_data(x, axis, tile, conv.padding[0] - padding[0])
        flops = 0
        for point in range(tile + 2):
            parts[point], spent = self._nested(
                parts[point], inner, None, strategy[1:], products, index * (tile + 2) + point
            )
            flops += spent
        return self._transform_output(parts, axis, output_length(x, conv, axis), conv.bias, residual), flops
