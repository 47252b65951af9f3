"""The `torch.ops.accel_detr` operators. Backends with native kernels register them here, per device type."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_FORWARD = "accel_detr::deformable_attention"
_BACKWARD = "accel_detr::deformable_attention_backward"
_ASSIGNMENT = "accel_detr::linear_assignment"
# `sizes` is flat: (h0, w0, h1, w1, ...).
_ARGUMENTS = "Tensor value, SymInt[] sizes, Tensor locations, Tensor weights, int[] points, bool discrete"

torch.library.define(_FORWARD, f"({_ARGUMENTS}) -> Tensor")
torch.library.define(_BACKWARD, f"(Tensor grad_output, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
torch.library.define(_ASSIGNMENT, "(Tensor cost, Tensor counts) -> Tensor")


def register_linear_assignment(device_type: str, solve: Callable[[Tensor, Tensor], Tensor]) -> None:
    torch.library.impl(_ASSIGNMENT, device_type, solve)


def register_deformable_attention(device_type: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
    """Register a device type's forward and backward kernels.

    Both must take any strides and return contiguous tensors of their inputs' types.
    """
    torch.library.impl(_FORWARD, device_type, forward)
    torch.library.impl(_BACKWARD, device_type, backward)


def deformable_attention(
    value: Tensor,
    shapes: Sequence[tuple[int, int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    discrete: bool,
) -> Tensor:
    sizes = [side for shape in shapes for side in shape]
    locations = locations.detach() if discrete else locations  # as in stock, their gradient is None and not zero
    return torch.ops.accel_detr.deformable_attention(value, sizes, locations, weights, list(points), discrete)


@torch.library.register_fake(_FORWARD)
def _forward_shape(value: Tensor, sizes: Any, locations: Tensor, *rest: Any) -> Tensor:
    return value.new_empty(value.shape[0], locations.shape[1], value.shape[2] * value.shape[3])


@torch.library.register_fake(_BACKWARD)
def _backward_shapes(
    grad_output: Tensor, value: Tensor, sizes: Any, locations: Tensor, weights: Tensor, *rest: Any
) -> Any:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (value, locations, weights))


@torch.library.register_fake(_ASSIGNMENT)
def _assignment_shape(cost: Tensor, counts: Tensor) -> Tensor:
    return cost.new_empty(cost.shape[0], cost.shape[2], dtype=torch.long)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    value, ctx.sizes, locations, weights, ctx.points, ctx.discrete = inputs
    ctx.save_for_backward(value, locations, weights)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    value, locations, weights = ctx.saved_tensors
    grad_value, grad_locations, grad_weights = torch.ops.accel_detr.deformable_attention_backward(
        grad_output, value, ctx.sizes, locations, weights, ctx.points, ctx.discrete
    )
    return grad_value, None, grad_locations, grad_weights, None, None


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("deformable_attention has no second derivative.")


torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save)
torch.library.register_autograd(_BACKWARD, _refuse_second_derivative)
