"""A whole model's inference forward."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from accel_detr import registry
from accel_detr.api import explain, optimize
from accel_detr.bench.agreement import compare_outputs
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.result import Comparison, describe_device
from accel_detr.bench.timing import time_side_by_side
from accel_detr.errors import AccelDetrError, InputError, one_line
from accel_detr.models.deformable import DeformableAttention
from accel_detr.models.synthetic import random_inputs


@torch.no_grad()
def bench_inference(
    model: Any, size: tuple[int, int], batch: int, runs: int, backend: str = "auto", **options: Any
) -> Comparison:
    """Stock fp32 against `optimize(backend=backend, **options)`, on one device."""
    chosen = registry.select(backend, model.device).backend
    device = chosen.device_for(model.device)
    stock = model.to(device).eval()
    twin = copy.deepcopy(stock)
    inputs = {name: tensor.to(device) for name, tensor in random_inputs(model.config, batch, *size).items()}
    optimized = None

    def run(peer: Any) -> Any:
        outputs = peer(**inputs)
        chosen.synchronize(device)
        return outputs

    def run_optimized() -> Any:
        nonlocal optimized
        if optimized is None:  # part of the time to the first result
            optimized = optimize(twin, backend, **options)
        return run(optimized)

    try:
        timings = time_side_by_side({"optimized": run_optimized, "stock": lambda: run(stock)}, runs)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        _blame_the_size(lambda: run(stock), size)
        raise
    report = explain(twin)
    census = report.convolutions
    assert census is not None
    if census.prepared < census.fused and "compiled" not in report.mode:
        raise AccelDetrError(f"Only {census.prepared} of {census.fused} convolutions took the fused path.\n{report}")

    fast_paths = {"fused convolutions": census.prepared, **report.replaced}
    layers = report.replaced.get(DeformableAttention.summary or "", 0)
    if layers and chosen.has_kernels and "eager" in report.mode and chosen.build_kernels() is None:
        with OperatorCounts() as operators:
            run_optimized()
        if operators.native_kernel_calls < layers:
            raise AccelDetrError(f"Only {operators.native_kernel_calls} of {layers} layers ran the native kernel.")
        fast_paths["native kernel calls"] = operators.native_kernel_calls
    return Comparison(
        work=f"{report.model}, batch {batch}, {size[0]}x{size[1]}",
        setup=f"{report.backend} backend, {report.precision}, {report.mode}; {describe_device(device)}",
        stock=timings["stock"],
        optimized=timings["optimized"],
        differences=compare_outputs(lambda: run(stock), run_optimized, half=report.precision != "fp32"),
        fast_paths="; ".join([*(f"{kind}: {count}" for kind, count in fast_paths.items()), *report.limitations]),
    )


def _blame_the_size(run_stock: Callable[[], Any], size: tuple[int, int]) -> None:
    """Many families need sides that divide by their stride, or enough pixels to select their queries from."""
    try:
        run_stock()
    except Exception as error:
        raise InputError(
            f"The stock model fails at {size[0]}x{size[1]} too ({one_line(error)}). Choose a size that it supports."
        ) from error
