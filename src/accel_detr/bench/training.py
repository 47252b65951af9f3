"""A whole training step: forward, loss with auxiliary terms, backward, clipping and AdamW."""

import copy
from functools import partial
from typing import Any

import torch

from accel_detr import registry
from accel_detr.api import explain, optimize
from accel_detr.bench.agreement import exact_float32, run_alike
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.loss import LossProblem
from accel_detr.bench.memory import peak_growth
from accel_detr.bench.result import Comparison, describe_device
from accel_detr.bench.synthetic import random_inputs
from accel_detr.bench.timing import time_side_by_side
from accel_detr.checkpoints.trainable import choose_parameters
from accel_detr.common.difference import Difference
from accel_detr.errors import AccelDetrError, InputError
from accel_detr.models.families import family_of


def bench_training(
    model: Any,
    size: tuple[int, int],
    batch: int,
    boxes: int,
    runs: int,
    backend: str,
    freeze: str | None = None,
    **options: Any,
) -> Comparison:
    family = family_of(model.config)
    if family.criterion is None:
        raise InputError(f"{family.title} keeps transformers' loss. Choose a family that has ours.")
    chosen = registry.select(backend, model.device).backend
    device = chosen.device_for(model.device)
    model.config.auxiliary_loss = True
    if freeze:
        choose_parameters(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and not (freeze == "backbone" and "backbone." in name))
    models = {"optimized": optimize(copy.deepcopy(model), backend, **options), "stock": model.to(device)}
    inputs: dict[str, Any] = {name: t.to(device) for name, t in random_inputs(model.config, batch, *size).items()}
    inputs["labels"] = LossProblem(model.config, [boxes] * batch, device).labels
    report = explain(models["optimized"])

    with exact_float32(), torch.no_grad():  # in eval mode, since the two draw different dropout masks
        expected, actual = run_alike(*(partial(models[name].eval(), **inputs) for name in ("stock", "optimized")))
    difference = Difference.by_norm(expected["loss"], actual["loss"], 1e-3 if report.precision == "fp32" else 0.02)
    del expected, actual
    fused = models["optimized"]._runtime.backend.fuses_optimizers
    optimizers = {name: torch.optim.AdamW(m.train().parameters(), 1e-6, fused=fused) for name, m in models.items()}

    def step(name: str) -> None:
        models[name](**inputs).loss.backward()
        torch.nn.utils.clip_grad_norm_(models[name].parameters(), 0.1)
        optimizers[name].step()
        optimizers[name].zero_grad()
        chosen.synchronize(device)

    timings = time_side_by_side({name: partial(step, name) for name in models}, runs)
    kept = sum(p.nbytes * (1 + 2 * p.requires_grad) for p in model.parameters()) / 2**20  # with AdamW's two moments
    growths = {name: peak_growth(partial(step, name), device) for name in models}
    peaks = {name: kept + growth for name, growth in growths.items() if growth is not None}
    with OperatorCounts() as operators:
        step("optimized")
    layers = report.replaced.get("deformable attention layers", 0)
    if (
        chosen.has_kernels
        and layers
        and not chosen.build_kernels(device)
        and operators.native_kernel_calls < 2 * layers
    ):
        raise AccelDetrError(f"Only {operators.native_kernel_calls} of {2 * layers} calls ran the native kernel.")
    fuses = (
        bool(report.convolutions and report.convolutions.fused)
        and report.precision == "fp32"
        and chosen.fuses_learning(inputs["pixel_values"])
    )
    if fuses and not options.get("compile") and not operators.dense_kernel_calls:
        raise AccelDetrError("No convolution ran on the dense kernels.")
    return Comparison(
        work=f"{report.model} training step, batch {batch}, {size[0]}x{size[1]}, {boxes} boxes each",
        setup=f"{report.backend} backend, {report.precision}, {report.mode}; {describe_device(device)}",
        stock=timings["stock"],
        optimized=timings["optimized"],
        differences={"loss": difference},
        fast_paths=f"{family.criterion.summary}; native kernel calls: {operators.native_kernel_calls}; "
        f"dense kernel calls: {operators.dense_kernel_calls.total()}",
        peak_megabytes=peaks,
    )
