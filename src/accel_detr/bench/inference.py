"""A whole model's inference forward."""

import copy
from typing import Any

import torch

from accel_detr import registry
from accel_detr.api import explain, optimize
from accel_detr.bench.agreement import compare_outputs
from accel_detr.bench.result import Comparison
from accel_detr.bench.timing import time_side_by_side
from accel_detr.errors import AccelDetrError
from accel_detr.models.synthetic import random_inputs
from accel_detr.reference.hardware import cpu_name


def describe_device(device: torch.device) -> str:
    return f"{cpu_name()}, {torch.get_num_threads()} threads" if device.type == "cpu" else str(device)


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

    timings = time_side_by_side({"optimized": run_optimized, "stock": lambda: run(stock)}, runs)
    report = explain(twin)
    census = report.convolutions
    assert census is not None
    if census.prepared < census.fused and "compiled" not in report.mode:
        raise AccelDetrError(f"Only {census.prepared} of {census.fused} convolutions took the fused path.\n{report}")

    fast_paths = {"fused convolutions": census.prepared, **report.replaced}
    return Comparison(
        work=f"{report.model}, batch {batch}, {size[0]}x{size[1]}",
        setup=f"{report.backend} backend, {report.precision}, {report.mode}; {describe_device(device)}",
        stock=timings["stock"],
        optimized=timings["optimized"],
        differences=compare_outputs(lambda: run(stock), run_optimized, half=report.precision != "fp32"),
        fast_paths="; ".join([*(f"{kind}: {count}" for kind, count in fast_paths.items()), *report.limitations]),
    )
