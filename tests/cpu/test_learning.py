"""Fused convolutions with gradients, against torch in float64 and against stock models."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

from accel_detr.checkpoints.trainable import choose_parameters
from accel_detr.cpu import convolution_backward
from accel_detr.reference.convolution import FoldedConv
from tests.support import tiny
from tests.support.checks import assert_same_gradients, assert_same_training
from tests.support.dense import needs_dense_kernels
from tests.support.ops import RecordedOps

pytestmark = needs_dense_kernels


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(convolution_backward, "FEWEST_NUMBERS", 1)
    monkeypatch.setattr(convolution_backward, "_PATCHES_AT_ONCE", 11)


def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    inputs, outputs = draw.choice([(3, 16), (32, 32), (64, 5), (17, 40), (48, 64)])
    kernel, stride, gap = (
        draw.choice([(1, 1), (3, 3), (3, 3), (7, 7), (1, 3)]),
        draw.choice([1, 1, 2]),
        draw.choice([1, 1, 2]),
    )
    if seed % 4 == 0:  # for Winograd's method
        (inputs, outputs), kernel, stride, gap = draw.choice([(32, 64), (96, 32)]), (3, 3), 1, 1
    padding = tuple(draw.choice([0, side // 2, side]) for side in kernel)
    settings = (stride, stride), padding, (gap, gap), 1, draw.choice(["relu", None])
    x, weight = torch.randn(draw.randint(1, 2), inputs, 15, 18), torch.randn(outputs, inputs, *kernel) / inputs
    residual = torch.randn(FoldedConv(weight, weight, *settings).output_shape(x)) if seed % 2 else None
    return settings, torch.rand(outputs) + 0.5 if seed % 3 else None, [x, weight, torch.randn(outputs), residual]


def both(settings, gain):
    return (
        lambda x, weight, bias, residual: convolution_backward.convolve(
            FoldedConv(weight, bias, *settings), gain, x, residual
        ),
        lambda x, weight, bias, residual: FoldedConv(weight, bias, *settings).scaled(gain)(x, residual),
    )


@pytest.mark.parametrize("seed", range(40))
def test_results_and_gradients(seed):
    settings, gain, tensors = random_case(seed)
    results = []
    for convolve, dtype in zip(both(settings, gain), (torch.float32, torch.float64), strict=True):
        leaves = [None if tensor is None else tensor.to(dtype).clone().requires_grad_() for tensor in tensors]
        with RecordedOps() as ops:
            y = convolve(*leaves)
            (y.square() / 2).sum().backward()  # which has no gradient where rounding could tip a ReLU
        results.append([y.double(), *(leaf.grad.double() for leaf in leaves if leaf is not None)])
        assert bool(ops.count("accel_detr_cpu::convolve")) == (dtype == torch.float32)
        assert ops.count("winograd_gradient") or seed % 4 or dtype != torch.float32
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 2e-5 * expected.norm()


@pytest.mark.parametrize("seed", range(4))
def test_second_derivatives_and_batched_gradients(seed):
    settings, gain, (x, weight, *rest) = random_case(seed)
    results = []
    for convolve in both(settings, gain):
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        y = convolve(*leaves, *rest).square()
        (slope,) = torch.autograd.grad(y.sum(), leaves[0], create_graph=True)
        upstream = torch.stack([torch.ones_like(y), y.detach()])
        batched = torch.autograd.grad(y, leaves, upstream, retain_graph=True, is_grads_batched=True)
        results.append([*batched, *torch.autograd.grad(slope.square().sum(), leaves)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@tiny.cases("detr", "deformable-two-stage", "rt-detr", "d-fine", "lw-detr", exhaustive=tiny.TRAINABLE)
def test_models_learn_as_stock_does(case):
    stock, optimized = tiny.model_pair(case)
    with RecordedOps() as ops:
        # DEIMv2 has single numbers whose gradients nearly cancel.
        assert_same_training(stock, optimized, 5e-3, same_rectifiers=True)
    assert ops.count("accel_detr_cpu::convolve") > 3
    assert_close(optimized.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-5)  # with the norms' statistics


@tiny.cases("detr-native", "rt-detr")
def test_a_batch_of_one_against_float64(case):
    optimized = tiny.model_pair(case)[1]
    pixels = torch.randn(1, 3, 96, 128)
    twin = copy.deepcopy(optimized).double()  # stock misreads a gradient at this batch size, and float64 is not fused
    for model, x in ((twin, pixels.double()), (optimized, pixels)):
        model.train().model(x).encoder_last_hidden_state[0].flatten().sin().sum().backward()
    assert_same_gradients(twin.float(), optimized)


def test_frozen_layers_keep_no_activations_and_no_weight_goes_stale():
    stock, optimized = (model.train() for model in tiny.model_pair("detr-native"))
    inputs, saved = tiny.padded_batch(stock), []
    optimized.model.backbone.requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        optimized.model.backbone(**inputs)
    assert not [tensor for tensor in saved if tensor.ndim == 4]
    for model in (stock, optimized):
        for parameter in model.model.backbone.parameters():
            parameter.data.mul_(1.1)
    assert_close(optimized(**inputs).logits, stock(**inputs).logits, rtol=1e-3, atol=1e-3)


def test_a_broken_image_still_spoils_the_loss_and_hooks_still_fire():
    model, seen = tiny.model_pair("detr-native")[1].train(), []
    inputs = tiny.padded_batch(model) | {"labels": tiny.random_labels()}
    conv = [module for module in model.modules() if isinstance(module, torch.nn.Conv2d)][3].requires_grad_()
    conv.register_full_backward_hook(lambda *_: seen.append(1))
    model(**inputs).loss.backward()
    inputs["pixel_values"][0, 0, 0, 0] = torch.nan
    assert (seen, model(**inputs).loss.isnan()) == ([1], True)


def test_frozen_pooling_and_attention_run_on_the_inference_kernels():
    stock, optimized = tiny.model_pair("detr-native")
    side = 200  # stock 4.55 embeds the first stage too, at a stride of 4, and has learned positions for 50 rows
    for model in (stock, optimized):
        model.requires_grad_(False).class_labels_classifier.requires_grad_()
    with RecordedOps() as ops:
        for model in (stock, optimized):
            model(**tiny.padded_batch(stock, side, side)).logits.sin().sum().backward()
        pool = next(module for module in optimized.modules() if isinstance(module, torch.nn.MaxPool2d))
        wide = torch.randn(1, 32, 8, 8).contiguous(memory_format=torch.channels_last)
        assert_close(pool(wide), torch.nn.functional.max_pool2d(wide, 3, 2, 1))
        assert pool(wide.requires_grad_()).requires_grad
    assert all(ops.count(f"accel_detr_cpu::{name}") for name in ("max_pool", "linear", "attention"))
    assert_same_gradients(stock, optimized)


@pytest.mark.parametrize("rows", ["AVX-512 VNNI"])
def test_in_bf16_frozen_layers_are_ours_and_gradients_are_as_close_as_stocks(use_rows, rows):
    use_rows(rows, "bf16")
    exact, optimized = tiny.model_pair("detr-native", precision="bf16")
    stock, inputs = copy.deepcopy(exact), tiny.padded_batch(exact)

    def gradients(model, autocast):
        choose_parameters(model)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = model(**inputs).logits
        logits.float().sin().sum().backward()
        return torch.cat([p.grad.flatten() for p in model.model.backbone.parameters() if p.grad is not None])

    with RecordedOps() as ops:
        actual = gradients(optimized, False)
    expected = gradients(exact, False)
    assert ops.count("accel_detr_cpu::convolve_bf16")
    assert (actual - expected).norm() <= 2 * (gradients(stock, True) - expected).norm()
