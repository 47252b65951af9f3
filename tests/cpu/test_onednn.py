import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import accel_detr
from accel_detr.cpu import onednn
from accel_detr.reference.convolution import FoldedConv
from tests.support.checks import assert_same_outputs
from tests.support.ops import RecordedOps, needs_onednn
from tests.support.tiny import model_pair

pytestmark = needs_onednn


def simple_conv(activation="relu"):
    return FoldedConv(torch.randn(8, 4, 3, 3), torch.randn(8), (1, 1), (0, 0), (1, 1), 1, activation)


@pytest.mark.parametrize("seed", range(60))
def test_random_convolutions_equal_float64(seed):
    draw = random.Random(seed)
    groups = draw.choice([1, 1, 2, 6])
    inputs, outputs = (groups * draw.choice([1, 3, 16]) for _ in range(2))
    kernel, stride, padding, dilation = (
        tuple(draw.choices(values, k=2)) for values in ([1, 3, 4, 7], [1, 2], [0, 1, 3], [1, 1, 2])
    )
    activation = draw.choice([None, "relu", "silu", "gelu"])
    weight, bias = torch.randn(outputs, inputs // groups, *kernel) / 8, torch.randn(outputs)
    packed = onednn.fuse(FoldedConv(weight, bias, stride, padding, dilation, groups, activation))
    assert isinstance(packed, onednn.PackedConv)
    activate = getattr(F, activation) if activation else lambda y: y

    for _ in range(2):
        x = torch.randn(draw.randint(1, 3), inputs, draw.randint(13, 30), draw.randint(13, 30))
        exact = F.conv2d(x.double(), weight.double(), bias.double(), stride, padding, dilation, groups)
        residual = torch.randn(exact.shape).contiguous(memory_format=torch.channels_last)
        kept = residual.clone()
        assert_close(packed(x), activate(exact).float(), rtol=1e-4, atol=1e-4)
        assert_close(packed(x, residual), activate(exact + kept).float(), rtol=1e-4, atol=1e-4)
        assert torch.equal(residual, kept)
        assert_close(packed(x, residual, True), activate(exact + kept).float(), rtol=1e-4, atol=1e-4)


def test_a_private_residual_is_overwritten():
    residual = torch.randn(1, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    assert onednn.fuse(simple_conv())(torch.randn(1, 4, 8, 8), residual, True).data_ptr() == residual.data_ptr()


def test_weights_are_packed_for_the_size_in_steady_use():
    packed = onednn.fuse(simple_conv())
    with RecordedOps() as ops:
        for side in (8, 8, 9, 8, 10, 10, 10, 8):
            packed(torch.randn(1, 4, side, side))
    used_packed = [args[1].is_mkldnn for _, args, _ in ops.named("_convolution_pointwise")]
    assert used_packed == [True, True, False, True, False, True, True, False]
    assert ops.count("_reorder_convolution_weight") == 2


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (1, 4, 2, 8)])
def test_a_wrong_input_is_named(shape):
    with pytest.raises(RuntimeError, match=r"4 input channels and a 3x3 kernel cannot take an input of shape \[1, "):
        onednn.fuse(simple_conv())(torch.randn(shape))


def test_diverged_weights_still_give_nan():
    conv = simple_conv()
    conv.weight[0, 0, 0, 0] = torch.nan
    assert onednn.fuse(conv)(torch.randn(1, 4, 8, 8))[0, 0].isnan().all()


def _raises(*args):
    raise AttributeError("no such operator")


@pytest.mark.parametrize(
    ("target", "replacement", "remark"),
    [
        ("torch.backends.mkldnn.is_available", lambda: False, "built without oneDNN"),
        ("torch.ops.mkldnn._reorder_convolution_weight", _raises, "no such operator"),
        ("torch.ops.mkldnn._convolution_pointwise", lambda *_: torch.zeros(1, 8, 5, 6), "wrong result"),
    ],
)
def test_the_rest_runs_where_onednn_is_missing_or_broken(monkeypatch, request, target, replacement, remark):
    path, name = target.rsplit(".", 1)
    owner = torch.backends.mkldnn if "backends" in path else torch.ops.mkldnn
    monkeypatch.setattr(owner, name, replacement)
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", "0")
    onednn._self_check.cache_clear()
    request.addfinalizer(onednn._self_check.cache_clear)

    stock, optimized = model_pair()
    with RecordedOps() as ops:
        assert_same_outputs(stock, optimized)
    report = accel_detr.explain(optimized)
    assert ops.count("mkldnn::") == 0
    assert report.convolutions.prepared == report.convolutions.fused
    assert remark in " ".join(report.limitations)
