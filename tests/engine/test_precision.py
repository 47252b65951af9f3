from types import SimpleNamespace

import pytest
import torch

import accel_detr
from accel_detr.bench.agreement import run_alike
from accel_detr.common.precision import Precision
from accel_detr.cpu import kernel_choice
from tests.support.checks import assert_same_outputs
from tests.support.ops import RecordedOps
from tests.support.tiny import cases, model_pair, padded_batch, random_labels, stock_model

HALVES = pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
DETR_LINE = ("detr", "detr-segmentation", "table-transformer", "conditional", "dab")
DEFORMABLE = ("deformable", "deformable-two-stage", "rt-detr", "rt-detr-v2", "d-fine", "deimv2", "grounding-dino")
DEFORMABLE += ("mm-grounding-dino", "lw-detr", "rf-detr")


def types_of_convolutions(ops):
    ours = [args[4] for _, args, _ in ops.named("accel_detr_cpu::convolve")]
    return {y.dtype for y in ours + [y for *_, y in ops.named("convolution") if not y.is_mkldnn]}


@HALVES
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.usefixtures("no_half_hardware")
def test_without_hardware_runs_fp32_and_says_so_once(precision, dtype, backend):
    with pytest.warns(accel_detr.Notice, match=f"no {precision} hardware") as notices:
        stock, optimized = model_pair(backend=backend, precision=precision)
    assert len(notices) == 1
    assert_same_outputs(stock, optimized)
    assert accel_detr.explain(optimized).precision == "fp32"


@pytest.mark.parametrize(("flag", "precision"), [("avx512_bf16", "bf16"), ("amx_bf16", "bf16"), ("asimdhp", "fp16")])
def test_with_hardware_the_precision_is_used(monkeypatch, flag, precision):
    monkeypatch.setattr("accel_detr.reference.hardware.cpu_flags", lambda: frozenset({flag}))
    assert accel_detr.explain(accel_detr.optimize(stock_model(), precision=precision)).precision == precision


@HALVES
@cases(*DETR_LINE, *DEFORMABLE)
@pytest.mark.usefixtures("half_hardware")
def test_activations_are_half_and_boxes_are_fp32(case, precision, dtype):
    stock, optimized = model_pair(case, precision=precision)
    inputs = padded_batch(stock)
    ops = RecordedOps()
    kernel_choice.problem(Precision.BF16)  # its self-check would be recorded

    def recorded():
        with ops:
            return optimized(**inputs)

    with torch.no_grad():
        expected, actual = (SimpleNamespace(**outputs) for outputs in run_alike(lambda: stock(**inputs), recorded))
    sampled = {(args[0].dtype, args[2].dtype, args[3].dtype) for _, args, _ in ops.named("deformable_attention")}
    assert sampled == ({(dtype, torch.float32, torch.float32)} if case in DEFORMABLE else set())
    assert types_of_convolutions(ops) == {dtype}
    assert {args[0].dtype for _, args, _ in ops.named("scaled_dot_product")} <= {dtype}
    assert {args[0].dtype for _, args, _ in ops.named("aten::sin")} <= {torch.float32, torch.float64}
    assert actual.pred_boxes.dtype == actual.logits.dtype == torch.float32
    assert not torch.equal(actual.pred_boxes, actual.pred_boxes.to(dtype).float())
    assert (actual.pred_boxes - expected.pred_boxes).abs().mean() < 4 * torch.finfo(dtype).eps
    assert all(parameter.dtype == torch.float32 for parameter in optimized.parameters())


@cases(*DETR_LINE)
@pytest.mark.usefixtures("half_hardware")
def test_the_loss_runs_in_fp32(case):
    stock, optimized = model_pair(case, precision="bf16")
    seen = []

    def loss_function(*args, **kwargs):
        tensors = [arg for arg in (*args, *kwargs.values()) if torch.is_tensor(arg) and arg.is_floating_point()]
        seen.append((torch.is_autocast_enabled("cpu"), {tensor.dtype for tensor in tensors}))
        return stock.loss_function(*args, **kwargs)

    optimized.loss_function = loss_function
    expected, actual = (m.train()(**padded_batch(stock), labels=random_labels()).loss for m in (stock, optimized))
    assert seen == [(False, {torch.float32})]
    assert actual.item() == pytest.approx(expected.item(), rel=0.03)
    actual.backward()
    assert all(p.grad.isfinite().all() for p in optimized.parameters() if p.grad is not None)


@pytest.mark.usefixtures("half_hardware")
def test_positions_of_a_half_model_are_rounded_once():
    def positions(model, pixels):
        embedding = next(m for m in model.modules() if type(m).__name__.endswith("SinePositionEmbedding"))
        seen = []
        embedding.register_forward_hook(lambda _, args, output: seen.append(output))
        with torch.no_grad():
            model(pixels)
        return seen[-1]

    pixels = torch.randn(1, 3, 64, 1280)
    exact = positions(stock_model(), pixels)
    assert torch.equal(positions(accel_detr.optimize(stock_model().bfloat16()), pixels.bfloat16()), exact.bfloat16())


def test_the_callers_autocast_is_followed_and_leaves_no_trace():
    stock, optimized = model_pair()
    kernel_choice.problem(Precision.BF16)  # its self-check would be recorded
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), RecordedOps() as ops:
        boxes = optimized(**padded_batch(stock)).pred_boxes
    assert types_of_convolutions(ops) == {torch.bfloat16}
    assert boxes.dtype == torch.float32
    assert_same_outputs(stock, optimized)


@pytest.mark.usefixtures("no_half_hardware")
def test_half_weights_without_hardware_get_a_notice():
    with pytest.warns(accel_detr.Notice, match=r"call model\.float\(\)"):
        model = accel_detr.optimize(stock_model().bfloat16())
    assert accel_detr.explain(model).precision == "bf16"


@HALVES
@cases("detr", "deformable", "deformable-two-stage", "rt-detr", "rt-detr-v2", "d-fine", "grounding-dino")
@pytest.mark.parametrize("stored_in_half", [False, True])
@pytest.mark.usefixtures("half_hardware")
def test_no_fp32_constant_promotes_the_activations(case, precision, dtype, stored_in_half):
    model, inputs = stock_model(case), padded_batch(stock_model(case))
    if stored_in_half:  # with no autocast to hide it, a promoted activation makes the next layer raise
        inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
        accel_detr.optimize(model.to(dtype))
    else:
        accel_detr.optimize(model, precision=precision)
    with torch.no_grad():
        outputs = model(**inputs)
    assert outputs.pred_boxes.isfinite().all()
    if stored_in_half:
        assert outputs.last_hidden_state.dtype == dtype
    elif case != "grounding-dino":  # its fusion layers scale by fp32 weights
        memory = outputs.encoder_last_hidden_state
        assert (memory[0] if isinstance(memory, list) else memory).dtype == dtype


@cases("omdet-turbo", "mask2former")
@pytest.mark.usefixtures("half_hardware")
def test_other_families_sample_at_fp32_locations(case):
    _, optimized = model_pair(case, precision="bf16")
    with torch.no_grad(), RecordedOps() as ops:
        optimized(**padded_batch(optimized))
    assert {args[2].dtype for _, args, _ in ops.named("deformable_attention")} == {torch.float32}
