"""Whole models on the CUDA backend, against stock on the same device."""

import contextlib

import pytest
import torch

import accel_detr
from accel_detr.bench.agreement import compare_outputs, run_alike
from accel_detr.common.difference import Difference
from accel_detr.common.query_selection import QuerySelection
from accel_detr.cuda import CudaBackend
from tests.support import tiny
from tests.support.checks import (
    assert_same_gradients,
    assert_same_outputs,
    assert_survives_diverged_predictions,
    with_current_loss,
)
from tests.support.host import host_traffic
from tests.support.ops import RecordedOps
from tests.support.tiny import cases, padded_batch, stock_model


def setup(case, device, **options):
    if options.get("precision") == "bf16" and not CudaBackend().supports(torch.bfloat16, device):
        pytest.skip("this GPU has no bf16")
    stock = stock_model(case, shallow=True).to(device)
    optimized = accel_detr.optimize(stock_model(case, shallow=True), "cuda", **options)
    assert optimized.device == device
    return stock, optimized, {name: tensor.to(device) for name, tensor in padded_batch(stock).items()}


def labels_on(device):
    return [{name: tensor.to(device) for name, tensor in label.items()} for label in tiny.random_labels()]


@cases(
    *("detr", "conditional", "dab", "deformable-two-stage", "rt-detr", "rt-detr-v2-discrete", "d-fine"),
    *("deimv2", "lw-detr", "rf-detr", "grounding-dino", "mask2former"),
)
def test_outputs(gpu, case):
    stock, optimized, inputs = setup(case, gpu)
    assert_same_outputs(stock, optimized, inputs)
    with torch.no_grad(), RecordedOps() as ops:
        optimized(**inputs)
    report = accel_detr.explain(optimized)
    assert ops.count("accel_detr::deformable_attention") == report.replaced.get("deformable attention layers", 0)
    assert report.convolutions.prepared == report.convolutions.fused > 0
    assert case not in ("detr", "rt-detr") or ops.count("accel_detr_cuda::convolve")


@cases("detr-native", "d-fine", "rf-detr", exhaustive=["deformable", "rt-detr", "deimv2", "lw-detr"])
@pytest.mark.usefixtures("own_products")
def test_outputs_on_our_own_products(gpu, case):
    stock, optimized, inputs = setup(case, gpu)
    assert_same_outputs(stock, optimized, inputs)
    with torch.no_grad(), RecordedOps() as ops:
        optimized(**inputs)
    assert sum("products.cu" in arguments[3] for _, arguments, _ in ops.named("cuda::convolve")) > 10


@pytest.mark.parametrize("route", ["timed", "own_products"])
def test_an_overflow_in_fp16_gives_no_finite_boxes(gpu, request, route):
    if route != "timed":
        request.getfixturevalue(route)
    stock, optimized, inputs = setup("detr-native", gpu, precision="fp16")
    with torch.no_grad():
        optimized(**inputs)
        inputs["pixel_values"][0, :, 16:40, 16:40] = 6e4
        outputs = optimized(**inputs)
        assert stock(**inputs).logits.isfinite().all()
    assert outputs.logits[0].isnan().all()
    assert outputs.logits[1].isfinite().all()


@cases("detr", "deformable-two-stage", "rt-detr", "d-fine", "lw-detr", "rf-detr")
@pytest.mark.skipif(not tiny.V5, reason="4.55 has other layers")
def test_inference_takes_the_fused_kernels(gpu, case):
    _, optimized, inputs = setup(case, gpu, precision="fp16")
    with torch.no_grad(), RecordedOps() as ops:
        optimized(**inputs)
    layers = accel_detr.explain(optimized).replaced.get("deformable attention layers", 0)
    assert ops.count("deformable_attention_around") == layers
    assert ops.count("accel_detr_cuda::layer_norm") >= 5


@cases("deformable-two-stage", "rt-detr", "d-fine", "lw-detr", "rf-detr", "grounding-dino")
def test_queries_are_picked_by_our_kernel_and_comparisons_can_overrule_it(gpu, case):
    _, optimized, inputs = setup(case, gpu)
    with torch.no_grad(), RecordedOps() as ops, QuerySelection() as own:
        boxes = optimized(**inputs).pred_boxes
    assert ops.count("accel_detr_cuda::topk") == len(own.picks) == 1
    with torch.no_grad(), QuerySelection([own.picks[0].flip(1)]):
        assert not torch.allclose(optimized(**inputs).pred_boxes, boxes)


@cases("detr", "rt-detr")
def test_torchs_default_of_tf32_convolutions(gpu, case, monkeypatch):
    stock, optimized, inputs = setup(case, gpu)

    def with_tf32():
        with monkeypatch.context() as patch:
            patch.setattr(torch.backends.cudnn, "allow_tf32", True)
            return optimized(**inputs)

    with torch.no_grad():
        gaps = compare_outputs(lambda: stock(**inputs), with_tf32, half=True)
    assert max(gap.largest for gap in gaps.values()) < 0.02


@cases("detr", "deformable", "rt-detr", "d-fine", "rf-detr")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(gpu, case, precision):
    stock, optimized, inputs = setup(case, gpu, precision=precision)
    with torch.no_grad():
        expected, actual = run_alike(lambda: stock(**inputs), lambda: optimized(**inputs))
    assert accel_detr.explain(optimized).precision == precision
    assert actual["pred_boxes"].dtype == actual["logits"].dtype == torch.float32
    for name in ("logits", "pred_boxes"):
        assert (
            0 < Difference.by_spread(expected[name], actual[name], 0).largest < {"bf16": 0.1, "fp16": 0.015}[precision]
        )


@cases("detr", "deformable", "rt-detr", "d-fine")
def test_training_takes_stocks_step(gpu, case):
    stock, optimized, inputs = setup(case, gpu)
    with_current_loss(stock)
    expected, actual = run_alike(*(lambda m=m: m.train()(**inputs, labels=labels_on(gpu)) for m in (stock, optimized)))
    torch.testing.assert_close(actual["loss"], expected["loss"], rtol=1e-3, atol=1e-4)
    for outputs in (expected, actual):
        outputs["loss"].backward()
    assert_same_gradients(stock, optimized, tolerance=1e-2)


@contextlib.contextmanager
def no_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        with host_traffic() as (reads, _):
            yield
        assert not reads


@cases("detr", "deformable-two-stage", "rt-detr", "d-fine")
def test_a_training_step_never_waits_for_the_host(gpu, case, monkeypatch):
    if gpu.type == "cpu":  # labels on a GPU are not read
        monkeypatch.setattr("accel_detr.losses.targets._is_readable", lambda *_: False)
    model = accel_detr.optimize(
        tiny.with_denoising(case) if "d-" in case or "rt" in case else stock_model(case), "cuda"
    )
    inputs = padded_batch(model) | {"labels": labels_on(gpu)}
    model.train()(**inputs).loss.backward()
    with no_waiting(gpu), RecordedOps() as ops:
        model(**inputs).loss.backward()
    assert ops.count("accel_detr::linear_assignment") == 1


def test_bad_labels_on_the_device_spoil_the_loss(gpu, monkeypatch):
    monkeypatch.setattr("accel_detr.losses.targets._is_readable", lambda *_: False)
    _, model, inputs = setup("detr", gpu)
    labels = labels_on(gpu)
    labels[1]["class_labels"][0] = 99
    assert model(**inputs, labels=labels).loss.isnan()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compile_uses_the_kernels(gpu):
    torch.compiler.reset()
    stock, optimized, inputs = setup("deformable", gpu)
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("inductor" if gpu.type == "cuda" else "aot_eager")(graph, example_inputs)

    for model in (stock, torch.compile(optimized, backend=backend)):
        model.train()(**inputs, labels=labels_on(gpu)).loss.backward()
    assert_same_gradients(stock, optimized, tolerance=1e-2)
    assert all(f"accel_detr.{op}" in "".join(graphs) for op in ("deformable_attention", "linear_assignment"))


@cases("detr", exhaustive=["deformable-two-stage", "rt-detr", "d-fine"])
def test_diverged_predictions(gpu, case):
    _, model, inputs = setup(case, gpu)
    assert_survives_diverged_predictions(model, inputs, labels_on(gpu))
