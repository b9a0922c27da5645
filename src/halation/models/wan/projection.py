"""A linear layer and its adapter as one step of the backward pass.

peft makes four tensors of the result's size, and autograd three of the input's. Here the adapter's product is added
into the base's in both passes. What the backward pass needs is also saved before the large product is taken, so a
checkpoint, which runs again only as far as its last saved tensor, leaves out the product that ends a block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from halation.errors import HalationError
from halation.models.linear import linear
from halation.models.quantize import FrozenLinear
from halation.models.wan.passes import in_groups

Gated = Callable[[Tensor, Tensor, Tensor], Tensor]  # adds a change times a gate to a stream


class _Factors(NamedTuple):
    """Sharding replaces a layer's parameters between the passes, so each pass reads them afresh."""

    base: Any
    down: Tensor | None = None  # [rank, inputs]
    up: Tensor | None = None  # [outputs, rank]
    scale: float = 1.0

    @classmethod
    def of(cls, layer: Any) -> "_Factors":
        if isinstance(layer, nn.Linear):
            return cls(layer)
        if layer.disable_adapters or layer.merged or not (names := layer.lora_A.keys() & layer.active_adapters):
            return cls(layer.base_layer)
        name, *others = names
        if others or layer.use_dora[name] or getattr(layer.lora_dropout[name], "p", 0):
            raise HalationError("Wan's blocks take one plain LoRA at a time, without dropout or DoRA; fuse the others")
        return cls(layer.base_layer, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return (self.base.matrix() if isinstance(self.base, FrozenLinear) else self.base.weight).to(dtype)


def project(layer: nn.Module, x: Tensor) -> Tensor:
    """Return `layer(x)` in the dtype of x, for a linear layer that may be frozen or have peft's adapter."""
    outline, product = _start(layer, x)
    return _Value.apply(product, outline)


def add_projection(stream: Tensor, layer: nn.Module, x: Tensor, gate: Tensor, gated: Gated, is_read: bool) -> Tensor:
    """Return `gated(stream, layer(x), gate)`. Unless the result `is_read`, it is good only for its gradients."""
    if gate.requires_grad:  # Its gradient reads the product.
        return gated(stream, project(layer, x), gate)
    outline, product = _start(layer, x)
    outline = _Gate.apply(outline, gate)
    return (
        _Value.apply(lambda: gated(stream.detach(), product(), gate), outline, stream) if is_read else outline + stream
    )


def gelu(x: Tensor) -> Tensor:
    """Only `project` or `add_projection` may take the result."""
    return _Gelu.apply(x)


def _start(layer: nn.Module, x: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    """Return a tensor without values that takes the result's gradient, and a function that computes the values."""
    factors = _Factors.of(layer)
    outline, low = _Gradients.apply(layer, x, factors.base.weight, factors.base.bias, factors.down, factors.up)

    def product() -> Tensor:
        y = linear(x.detach().flatten(0, -2), factors.matrix(x.dtype), factors.base.bias.to(x.dtype))
        if factors.up is not None:
            torch.addmm(y, low, factors.up.to(x.dtype).T, out=y)
        return y.view(outline.shape)

    return outline, product


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: nn.Module, x: Tensor, *weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        factors, rows, low = _Factors.of(layer), x.flatten(0, -2), None
        if factors.down is not None:
            low = linear(rows, factors.down.to(x.dtype)) * factors.scale
            context.mark_non_differentiable(low)
        _, _, of_weight, _, of_down, _ = context.needs_input_grad
        context.layer, context.shape, context.scale = layer, x.shape, factors.scale
        context.save_for_backward(rows if of_weight or of_down else None, low)
        context.set_materialize_grads(False)
        return x.new_empty(()).expand(*x.shape[:-1], factors.base.out_features), low

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        _, of_x, of_weight, of_bias, of_down, of_up = context.needs_input_grad
        (rows, low), factors, dy = context.saved_tensors, _Factors.of(context.layer), gradient.flatten(0, -2)
        dlow = None if factors.up is None else linear(dy, factors.up.to(dy.dtype).T) * context.scale
        found = (
            dy.T @ rows if of_weight else None,
            dy.sum(0) if of_bias else None,
            dlow.T @ rows if of_down and dlow is not None else None,
            dy.T @ low if of_up else None,
        )
        del rows  # Under a checkpoint this frees it, before its gradient is made.
        if not of_x:
            return None, None, *found
        dx = linear(dy, factors.matrix(dy.dtype).T)
        if dlow is not None and factors.down is not None:
            torch.addmm(dx, dlow, factors.down.to(dy.dtype), out=dx)
        return None, dx.view(context.shape), *found


class _Gate(torch.autograd.Function):
    """It multiplies an outline, and so only the gradient."""

    @staticmethod
    def forward(context: Any, outline: Tensor, gate: Tensor) -> Tensor:
        context.save_for_backward(gate)
        return outline.view_as(outline)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (gate,) = context.saved_tensors
        return (in_groups(gradient, gate) * gate[:, :, None]).flatten(1, 2).to(gradient.dtype), None


class _Value(torch.autograd.Function):
    """It stands for the sum of its terms, and `compute` gives that sum's values."""

    @staticmethod
    def forward(context: Any, compute: Callable[[], Tensor], *terms: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(gradient if is_wanted else None for is_wanted in context.needs_input_grad)


class _Gelu(torch.autograd.Function):
    """Its gradient overwrites the one that it is given. A third tensor of this size would be the step's peak."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return nn.functional.gelu(x, approximate="tanh")

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (x,) = context.saved_tensors
        return torch.ops.aten.gelu_backward.grad_input(gradient, x, approximate="tanh", grad_input=gradient)
