"""Training's products on oneDNN, against torch in float64 and against stock models. They are forced on, on any CPU."""

import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from accel_detr.cpu import convolution_backward, onednn_matmul
from accel_detr.cpu.backend import CpuBackend
from tests.cpu.test_learning import both, random_case
from tests.support import tiny
from tests.support.checks import assert_same_training
from tests.support.dense import needs_dense_kernels
from tests.support.ops import RecordedOps

pytestmark = needs_dense_kernels
ONEDNN = "_linear_pointwise"


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setattr(onednn_matmul, "has_slow_blas", lambda: True)
    monkeypatch.setattr(onednn_matmul, "FEWEST_MULTIPLICATIONS", 1)
    assert onednn_matmul.pays(1)  # and its self-check is not counted in a test


def laid_out(draw, rows, columns):
    return draw.choice(
        [
            torch.randn(rows, columns),
            torch.randn(columns, rows).T,
            torch.randn(rows, 2 * columns + 1)[:, 1::2],
            torch.randn(rows + 1, columns)[1:],
            torch.randn(1, columns).expand(rows, -1),
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_linear_layers_in_any_layout(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, depth, columns = (draw.choice([1, 7, 32, 75]) for _ in range(3))
    x, upstream = (laid_out(draw, 2 * rows, width).unflatten(0, (2, rows)) for width in (depth, columns))
    tensors = [x, laid_out(draw, columns, depth), torch.randn(2 * columns)[::2] if seed % 3 else None]
    frozen, results = draw.choice([0, 1, None]), []
    for linear, dtype in ((CpuBackend().linear, torch.float32), (F.linear, torch.float64)):
        leaves = [t if t is None else t.to(dtype).detach().requires_grad_(i != frozen) for i, t in enumerate(tensors)]
        with RecordedOps() as ops:
            y = linear(*leaves)
            gradients = torch.autograd.grad(
                y, [t for t in leaves if t is not None and t.requires_grad], upstream.to(dtype)
            )
        assert ops.count(ONEDNN) == (dtype == torch.float32) * (3 if frozen is None else 2)
        results.append([tensor.double() for tensor in (y, *gradients)])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_edits_in_place_second_derivatives_and_batched_gradients():
    torch.manual_seed(0)
    leaves, results = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 9), (4, 9), (4,))], []
    for linear in (CpuBackend().linear, F.linear):
        y = linear(*leaves).mul_(0.1).sin()
        (slope,) = torch.autograd.grad(y.sum(), leaves[0], create_graph=True)
        upstream = torch.stack([torch.ones_like(y), y.detach()])
        batched = torch.autograd.grad(y, leaves, upstream, retain_graph=True, is_grads_batched=True)
        results.append([*batched, *torch.autograd.grad(slope.square().sum(), leaves)])
    assert_close(*results)


@pytest.mark.parametrize("seed", [seed for seed in range(24) if seed % 4])
def test_gradients_of_convolutions(seed):
    settings, gain, (x, weight, *rest) = random_case(seed)
    results = []
    for convolve in both(settings, gain):
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        with RecordedOps() as ops:
            results.append((torch.autograd.grad(convolve(*leaves, *rest).square().sum(), leaves), ops))
    (actual, ops), (expected, _) = results
    assert ops.count(ONEDNN) or ops.count("winograd_gradient") or x.shape[1] == 3
    assert all((a - e).norm() <= 2e-5 * e.norm() for a, e in zip(actual, expected, strict=True))


@tiny.cases("detr", "deformable-two-stage", exhaustive=tiny.TRAINABLE)
def test_models_learn_as_stock_does(case, monkeypatch):
    monkeypatch.setattr(convolution_backward, "FEWEST_NUMBERS", 1)
    with RecordedOps() as ops:
        assert_same_training(*tiny.model_pair(case), 5e-3, same_rectifiers=True)
    assert ops.count(ONEDNN) > 30


def test_autocast_a_switched_off_onednn_and_wrong_shapes_stay_with_torch(monkeypatch):
    x, weight, linear = torch.randn(6, 8), torch.randn(4, 8, requires_grad=True), CpuBackend().linear
    with RecordedOps() as ops:
        with torch.autocast("cpu", torch.bfloat16):
            assert linear(x, weight, None).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            linear(x.T, weight, None)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        assert_close(linear(x, weight, None), x @ weight.T)
    assert not ops.count(ONEDNN)


@pytest.mark.parametrize("changed", [lambda *_: torch.zeros(3, 3), lambda: None])
def test_a_changed_private_operator_is_not_used(changed, monkeypatch):
    monkeypatch.setattr(onednn_matmul, "_by_onednn", changed)
    monkeypatch.setattr(onednn_matmul, "_works", onednn_matmul._works.__wrapped__)
    x, weight = torch.randn(6, 8), torch.randn(4, 8, requires_grad=True)
    assert_close(CpuBackend().linear(x, weight, None), x @ weight.T)


def test_a_relu_keeps_nan():
    x = torch.full((6, 8), torch.nan)
    assert CpuBackend().linear(x, torch.randn(4, 8, requires_grad=True), None, "relu").isnan().all()
