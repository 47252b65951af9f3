"""The public operators. Each runs on the best backend for its tensors' device."""

import operator
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from accel_detr import registry
from accel_detr.backend import Backend
from accel_detr.common.autocast import without_autocast
from accel_detr.errors import InputError
from accel_detr.reference import assignment
from accel_detr.reference.deformable import Shapes, check_arguments, mismatch

__all__ = ["deformable_attention", "linear_assignment"]

_backends: dict[str, Backend] = {}
_kernels_checked: set[str] = set()


def deformable_attention(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    points_per_level: Sequence[int] | None = None,
    method: Literal["bilinear", "discrete"] = "bilinear",
) -> Tensor:
    """Compute multi-scale deformable attention, differentiable in `value`, `locations` and `weights`.

    Args:
        value: [B,S,H,D]: the levels' pixels, row by row, one level after another. fp32, bf16, fp16 or fp64.
        shapes: `((height, width), ...)` of each level, as Python integers.
        locations: [B,Q,H,L,P,2], or [B,Q,H,sum(P),2] with `points_per_level`. (x, y); a map spans 0 to 1.
        weights: The shape of `locations` without its last dimension.
        points_per_level: How many of the points belong to each level.
        method: "bilinear" reads zeros outside a map. "discrete" reads one pixel, the nearest on the map.

    Returns:
        [B,Q,H*D] in the type of `value`. Coordinates and sums are in fp32 at least.
    """
    if method not in ("bilinear", "discrete"):
        raise InputError(f"deformable_attention: method must be 'bilinear' or 'discrete', not {method!r}.")
    shapes = _as_integers(shapes)
    if points_per_level is None:
        if locations.ndim != 6 or locations.shape[3] != len(shapes) or weights.shape != locations.shape[:-1]:
            problem = "without points_per_level, locations must be [B,Q,H,L,P,2] and weights [B,Q,H,L,P], for L shapes"
            raise mismatch(problem, value, shapes, locations, weights)
        points_per_level = [operator.index(locations.shape[4])] * len(shapes)
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)
    check_arguments(value, shapes, locations, weights, points_per_level)
    _choose_backend(value.device, True)
    backend = _backends[value.device.type]
    with without_autocast(value.device):
        return backend.deformable_attention(value, shapes, locations, weights, points_per_level, method == "discrete")


def linear_assignment(cost: Tensor, counts: Tensor) -> Tensor:
    """Give each target its own query at the least total cost, exactly, in a batch of padded problems.

    Args:
        cost: [N,Q,T]. Columns past a problem's count are never read. A pair with a NaN or infinite cost is used only
            where no assignment of the same size avoids it.
        counts: [N] integers from 0 to T, on the CPU or on the device of `cost`. Any other count raises, or if it
            is on a GPU, where that would need a synchronisation, counts as 0.

    Returns:
        [N,T] int64, on the device of `cost`: each target's query. -1 for padding, and for the targets that are left
        over where there are more than Q.
    """
    assignment.check_arguments(cost, counts)
    _choose_backend(cost.device, False)
    return _backends[cost.device.type].linear_assignment(cost, counts)


def _as_integers(shapes: Shapes) -> Shapes:
    if isinstance(shapes, Tensor):
        raise InputError(
            "deformable_attention: shapes must be Python integers, because reading a tensor stalls the device. "
            "Call .tolist() on it, once."
        )
    if not all(hasattr(shape, "__len__") and len(shape) == 2 for shape in shapes):
        raise InputError(f"deformable_attention: shapes must be (height, width) pairs, not {shapes}.")
    if any(isinstance(side, float) for shape in shapes for side in shape):
        raise InputError(f"deformable_attention: shapes must be Python integers, not {shapes}.")
    return [(height, width) for height, width in shapes]


@torch.compiler.assume_constant_result  # runs for real, and not traced, under torch.compile
def _choose_backend(device: torch.device, needs_kernels: bool) -> None:
    device_type = device.type
    if device_type not in _backends or (needs_kernels and device_type not in _kernels_checked):
        selection = registry.for_tensors(device)
        if needs_kernels:
            selection.require_kernels(device)
            _kernels_checked.add(device_type)
        _backends[device_type] = selection.backend
