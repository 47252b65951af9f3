"""The deformable attention operator alone, at the size of Deformable DETR's encoder."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel_detr import registry
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.result import Comparison, describe_device
from accel_detr.bench.stock import stock_deformable_attention
from accel_detr.bench.timing import time_side_by_side
from accel_detr.common.difference import Difference
from accel_detr.common.precision import Precision
from accel_detr.errors import AccelDetrError
from accel_detr.reference.deformable import Shapes

HEADS, CHANNELS, POINTS, STRIDES = 8, 32, 4, (8, 16, 32, 64)
_NEARBY_PIXELS = 4.0


def encoder_problem(size: tuple[int, int], batch: int, nearby: bool) -> tuple[Shapes, list[Tensor]]:
    """Return the level shapes and a random [value, locations, weights] for an encoder layer.

    Every pixel is a query, which samples near itself if `nearby`, and else anywhere.
    """
    shapes = [(math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in STRIDES]
    centres = torch.cat(
        [torch.cartesian_prod((torch.arange(h) + 0.5) / h, (torch.arange(w) + 0.5) / w).flip(-1) for h, w in shapes]
    )
    generator = torch.Generator().manual_seed(0)
    grid = (batch, len(centres), HEADS, len(shapes), POINTS)
    if nearby:
        pixel = 1 / torch.tensor(shapes).flip(-1)[:, None]
        locations = torch.randn(*grid, 2, generator=generator).mul_(_NEARBY_PIXELS * pixel)
        locations += centres[:, None, None, None]
    else:
        locations = torch.rand(*grid, 2, generator=generator)
    value = torch.randn(*grid[:3], CHANNELS, generator=generator)
    return shapes, [value, locations, torch.randn(grid, generator=generator).flatten(3).softmax(-1).view(grid)]


def bench_operator(size: tuple[int, int], batch: int, runs: int, backend: str, precision: str) -> list[Comparison]:
    selection = registry.select(backend, torch.device("cpu"))
    device = selection.backend.device_for(torch.device("cpu"))
    problem = selection.require_kernels(device)
    precision = str(selection.backend.fastest_float(device)) if precision == "auto" else precision
    return [
        _compare(selection.backend, size, batch, runs, precision, nearby, backward, problem)
        for nearby in (True, False)
        for backward in (False, True)
    ]


def _compare(
    backend: Any,
    size: tuple[int, int],
    batch: int,
    runs: int,
    precision: str,
    nearby: bool,
    backward: bool,
    kernel_problem: str | None,
) -> Comparison:
    device = backend.device_for(torch.device("cpu"))
    shapes, tensors = encoder_problem(size, batch, nearby)
    inputs = [tensor.to(device).requires_grad_(backward) for tensor in tensors]
    our_inputs = [inputs[0].detach().to(Precision(precision).dtype).requires_grad_(backward), *inputs[1:]]
    upstream = torch.randn_like(inputs[0]).flatten(2)

    def ours(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
        flat = locations.flatten(3, 4), weights.flatten(3, 4)
        return backend.deformable_attention(value, shapes, *flat, [POINTS] * len(shapes), False)

    def run(function: Callable[..., Tensor], arguments: list[Tensor]) -> list[Tensor]:
        output = function(arguments[0], shapes, *arguments[1:])
        gradients = torch.autograd.grad(output, arguments, upstream.to(output.dtype)) if backward else ()
        backend.synchronize(device)
        return [output, *gradients]

    peers = {"optimized": lambda: run(ours, our_inputs), "stock": lambda: run(stock_deformable_attention, inputs)}
    timings = time_side_by_side(peers, runs)
    with OperatorCounts() as operators:
        actual = peers["optimized"]()
    if backend.has_kernels and kernel_problem is None and operators.native_kernel_calls != 1 + backward:
        raise AccelDetrError(f"The {backend.name} backend's kernel did not run.")

    names = ("output", "value gradient", "location gradient", "weight gradient")
    # By norm: the gradient of a location jumps at each pixel centre, and rounding decides the side.
    differences = {
        name: Difference.by_norm(wanted, got, 1e-2 if loose or precision != "fp32" else 1e-4)
        for name, wanted, got, loose in zip(names, peers["stock"](), actual, (0, 0, 1, 0), strict=False)
    }
    return Comparison(
        work=f"Deformable attention {'forward and backward' if backward else 'forward'}, batch {batch}, "
        f"{inputs[0].shape[1]} queries sampling {'near themselves' if nearby else 'anywhere'}",
        setup=f"{backend.name} backend, {precision}; {describe_device(device)}",
        stock=timings["stock"],
        optimized=timings["optimized"],
        differences=differences,
        fast_paths=kernel_problem or f"native kernel calls: {operators.native_kernel_calls}",
    )
