"""A whole model's inference forward."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from accel_detr import registry
from accel_detr.api import explain, optimize
from accel_detr.bench.agreement import compare_outputs, compare_replay, exact_float32
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.result import Comparison, describe_device
from accel_detr.bench.synthetic import random_inputs
from accel_detr.bench.timing import time_side_by_side
from accel_detr.errors import AccelDetrError, InputError, one_line
from accel_detr.models.layers.deformable import DeformableAttention


@torch.no_grad()
def bench_inference(
    model: Any, size: tuple[int, int], batch: int, runs: int, backend: str = "auto", **options: Any
) -> Comparison:
    """Time and compare stock fp32 inference and `optimize(backend=backend, **options)`, on one device."""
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
    half, differences = report.precision != "fp32", {}
    census = report.convolutions
    assert census is not None
    if census.prepared < census.fused and "compiled" not in report.mode:
        raise AccelDetrError(f"Only {census.prepared} of {census.fused} convolutions took the fused path.\n{report}")

    fast_paths = {"fused convolutions": census.prepared, **report.replaced}
    if "graphs" in report.mode:
        if not report.replays:
            raise AccelDetrError(f"No graph was replayed.\n{report}")
        fast_paths["graph replays"] = report.replays
    if report.mode != "eager":
        # Operators and query selection cannot be seen inside a graph, so it is held to the plain optimized model.
        eager = optimize(copy.deepcopy(stock), backend, precision=report.precision)
        with exact_float32():
            gap = compare_replay(eager, twin, inputs, rounds_differently=half and "compiled" in report.mode)
        differences, optimized = {f"{report.mode} detections": gap}, eager
    layers = report.replaced.get(DeformableAttention.summary or "", 0)
    if (layers or chosen.has_dense_kernels()) and chosen.has_kernels and chosen.build_kernels(device) is None:
        with OperatorCounts() as operators:
            run_optimized()
        if operators.native_kernel_calls < layers:
            raise AccelDetrError(f"Only {operators.native_kernel_calls} of {layers} layers ran the native kernel.")
        dense = operators.dense_kernel_calls.total()
        if chosen.has_dense_kernels() and census.fused and not (dense or half):
            raise AccelDetrError(f"No layer ran on the dense kernels.\n{report}")
        counts = {"native kernel calls": operators.native_kernel_calls, "dense kernel calls": dense}
        if report.precision != "fp32":
            counts[f"of them in {report.precision}"] = operators.products_in(report.precision)
        if report.precision == "int8" and not operators.products_in("int8"):
            raise AccelDetrError(f"No layer is large enough to run in int8.\n{report}")
        fast_paths |= {name: count for name, count in counts.items() if count}
    with exact_float32():
        differences |= compare_outputs(lambda: run(stock), run_optimized, half, report.precision == "int8")
    return Comparison(
        work=f"{report.model}, batch {batch}, {size[0]}x{size[1]}",
        setup=f"{report.backend} backend, {report.precision}, {report.mode}; {describe_device(device)}",
        stock=timings["stock"],
        optimized=timings["optimized"],
        differences=differences,
        fast_paths="; ".join([*(f"{kind}: {count}" for kind, count in fast_paths.items()), *report.limitations]),
    )


def _blame_the_size(run_stock: Callable[[], Any], size: tuple[int, int]) -> None:
    """Raise an error about the image size if the stock model fails at it too.

    Many families need sides that divide by their stride, or enough pixels to select their queries from.
    """
    try:
        run_stock()
    except Exception as error:
        raise InputError(
            f"The stock model fails at {size[0]}x{size[1]} too ({one_line(error)}). Choose a size that it supports."
        ) from error
