"""Random problems for the CPU's dense kernels. Each check holds one to torch in float64, and sees that it ran."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from accel_detr.common.precision import Precision
from accel_detr.cpu import CpuBackend, functional
from accel_detr.cpu.convolution import NativeConv
from accel_detr.cpu.linear import NativeLinear
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.linear import FoldedLinear
from accel_detr.reference.norm import SummedNorm
from accel_detr.reference.steps import Surroundings
from tests.support.ops import RecordedOps

needs_dense_kernels = pytest.mark.skipif(not CpuBackend().has_dense_kernels(), reason="the dense kernels are off here")
ACTIVATIONS = [None, "relu", "silu", "gelu"]


def activated(name, y):
    return getattr(F, name)(y) if name else y


def assert_exact(actual, exact):
    assert_close(actual, exact.float(), rtol=2e-5, atol=2e-5)


def random_conv(inputs, outputs, kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1), activation=None):
    weight = torch.randn(outputs, inputs, *kernel)
    return FoldedConv(weight / weight[0].numel() ** 0.5, torch.randn(outputs), stride, padding, dilation, 1, activation)


def check_conv(conv, shape, kernel):
    x, native = torch.randn(shape), NativeConv(conv)
    exact = F.conv2d(x.double(), conv.weight.double(), conv.bias.double(), conv.stride, conv.padding, conv.dilation)
    residual = torch.randn(exact.shape).contiguous(memory_format=torch.channels_last)
    kept = residual.clone()
    with RecordedOps() as ops:
        plain = native(x)
    assert [func.name() for func, *_ in ops.named("accel_detr_cpu")] == [f"accel_detr_cpu::{kernel}"]
    assert_exact(plain, activated(conv.activation, exact))
    assert_exact(native(x, residual), activated(conv.activation, exact + kept))
    assert torch.equal(residual, kept)
    overwritten = native(x, residual, True)
    assert overwritten.data_ptr() == residual.data_ptr()
    assert_exact(overwritten, activated(conv.activation, exact + kept))


def check_direct(draw):
    kernel, stride, padding, dilation = (
        tuple(draw.choices(values, k=2)) for values in ([1, 1, 3, 4, 7], [1, 2, 3], [0, 1, 3], [1, 1, 2])
    )
    inputs, outputs = draw.choice([1, 3, 7, 8, 19]), draw.choice([1, 9, 16, 33, 64])
    conv = random_conv(inputs, outputs, kernel, stride, padding, dilation, draw.choice(ACTIVATIONS))
    check_conv(conv, (draw.randint(1, 3), inputs, draw.randint(13, 20), draw.randint(13, 50)), "convolve")


def check_winograd(draw):
    inputs, outputs = draw.choices([32, 64, 96], k=2)
    padding = draw.choice([(1, 1), (1, 1), (0, 2), (5, 0)])
    conv = random_conv(inputs, outputs, padding=padding, activation=draw.choice(ACTIVATIONS))
    sides = [draw.randint(max(1, 3 - 2 * pad), draw.choice([6, 40])) for pad in padding]
    check_conv(conv, (draw.randint(1, 3), inputs, *sides), "convolve_winograd")


def check_linear(draw):
    depth, columns = draw.choice([1, 5, 16, 37, 300]), draw.choice([16, 17, 64, 250])
    x = torch.randn(depth, draw.randint(1, 2), draw.choice([48, 61, 1100])).movedim(0, -1)
    weight, bias = torch.randn(depth, columns).T / depth**0.5, draw.choice([None, torch.randn(columns, 2)[:, 0]])
    activation = draw.choice(ACTIVATIONS)
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    assert_exact(functional.linear(x, weight, bias, activation), activated(activation, exact))


def check_attention(draw):
    batch, heads, queries = draw.randint(1, 2), draw.randint(1, 3), draw.randint(48, 110)
    keys, depth, width = (draw.choice(sizes) for sizes in ([1, 7, 32, 75], [1, 8, 32, 50], [3, 16, 32, 70]))
    query, key, value = (
        torch.randn(batch, rows, heads, columns).transpose(1, 2)
        for rows, columns in ((queries, depth), (keys, depth), (keys, width))
    )
    value = draw.choice([value, value.mT.contiguous().mT])
    shape = draw.choice([None, (batch, 1, 1, keys), (queries, keys), (1, heads, queries, 1)])
    mask = shape and torch.randn(shape)
    if shape and shape[-1] > 1:
        mask[..., 1::3] = draw.choice([-torch.inf, torch.finfo(torch.float32).min])
    scale = draw.uniform(0.1, 0.5)
    exact = (query.double() @ key.double().mT * scale + (mask if shape else 0)).softmax(-1) @ value.double()
    assert_exact(functional.attention(query, key, value, mask, scale), exact)


def _channel_slice(x):
    """The same map, channels last, in the middle of a wider one whose other channels are NaN."""
    wide = torch.full((x.shape[0], *x.shape[2:], x.shape[1] + 5), torch.nan, dtype=x.dtype).permute(0, 3, 1, 2)
    return wide, wide[:, 2:-3].copy_(x)


def check_surroundings(draw):
    """Each kind of convolution from a slice into a slice, with the padding, scale and residual that it absorbs."""
    kind = draw.choice(["convolve", "convolve_winograd", "convolve_depthwise"])
    activation = draw.choice(ACTIVATIONS)
    if kind == "convolve_winograd":
        conv = random_conv(32, 64, activation=activation)
    else:
        side, stride = draw.choice([1, 2, 3, 5]), draw.choice([1, 2])
        window = (side, side), (stride, stride), (side // 2, draw.choice([0, side // 2]))
        if kind == "convolve":
            conv = random_conv(draw.choice([3, 8, 21]), draw.choice([8, 16, 21, 64]), *window, activation=activation)
        else:
            channels = draw.choice([5, 16, 64, 171])
            conv = replace(random_conv(1, channels, *window, activation=activation), groups=channels)
    affine = draw.choice([None, (torch.tensor(-1.5), torch.tensor(0.25))])
    around = Surroundings(draw.choice([(0, 0), (1, 1), (0, 2)]), affine, draw.random() < 0.5)

    x = torch.randn(draw.randint(1, 2), conv.weight.shape[1] * conv.groups, draw.randint(5, 12), draw.randint(5, 40))
    shape = conv.output_shape(x, around.extra_padding)
    residual = draw.choice([None, _channel_slice(torch.randn(shape))[1]])
    whole, out = _channel_slice(torch.zeros(shape))
    with RecordedOps() as ops:
        actual = NativeConv(conv, around=around)(_channel_slice(x)[1], residual, out=out)
    assert [func.name() for func, *_ in ops.named("accel_detr_cpu")] == [f"accel_detr_cpu::{kind}"]
    assert actual.data_ptr() == out.data_ptr()
    assert whole.isnan().sum() == whole.numel() - out.numel()

    below, right = around.extra_padding
    sums = replace(conv, activation=None).to(torch.float64)(F.pad(x.double(), (0, right, 0, below)))
    summand = 0 if residual is None else residual
    scale, shift = affine or (1, 0)
    if around.adds_last:
        assert_exact(actual, activated(activation, sums) * scale + shift + summand)
    else:
        assert_exact(actual, activated(activation, sums + summand) * scale + shift)


def check_packed_linear(draw):
    depth, columns = draw.choice([1, 5, 37, 300]), draw.choice([1, 4, 17, 64])
    x = torch.randn(draw.randint(1, 2), draw.choice([1, 7, 300]), depth + 3)[..., :depth]
    weight, bias = torch.randn(columns, depth) / depth**0.5, draw.choice([None, torch.randn(columns)])
    activation, residual = draw.choice(ACTIVATIONS), torch.randn(*x.shape[:2], columns)
    exact = activated(activation, F.linear(x.double(), weight.double(), None if bias is None else bias.double()))
    layer = NativeLinear(FoldedLinear(weight, bias, activation, Precision.FP32))
    with RecordedOps() as ops:
        results = layer(x), layer.added_to(residual, x)
    assert ops.count("accel_detr_cpu::linear_fp32") == 2
    assert_exact(results[0], exact)
    assert_exact(results[1], exact + residual)


def check_layer_norm(draw):
    width = draw.choice([1, 21, 32, 96, 256])
    x, residual = torch.randn(2, draw.randint(1, 150), 2, width).transpose(1, 2) + draw.choice([0, 10])
    (gain, shift), eps = torch.randn(width, 2).T, draw.choice([1e-5, 0.1])
    gates, limit = torch.randn(*x.shape[:-1], 2 * width), draw.choice([math.inf, 11.0])

    def check(total, *arguments, **more):
        exact = F.layer_norm(total, (width,), gain.double(), shift.double(), eps)
        assert_exact(functional.layer_norm(SummedNorm(*arguments, gain, shift, eps, **more), torch.float32), exact)

    check(x.double(), x, None)
    check(x.bfloat16().double() + residual, x.bfloat16(), residual)
    first, second = gates.double().sigmoid().chunk(2, -1)
    check((first * residual + second * x).clamp(-limit, limit), x, residual, gates=gates, limit=limit)


def check_max_pool(draw):
    side = draw.randint(1, 5)
    window = (side, draw.randint(1, 3), draw.randint(0, side // 2))
    below, right = extra = (0, 0) if window[2] else draw.choice([(0, 0), (1, 1), (0, 2)])
    x = torch.randn(draw.randint(1, 2), draw.choice([3, 16, 70]), draw.randint(5, 12), draw.randint(5, 12))
    x[:, 0], x[:, 1, 2, 2], x[:, 2, 0, 0] = -torch.inf, torch.nan, torch.inf
    actual = functional.max_pool(_channel_slice(x)[1], *window, extra)
    assert_close(actual, F.max_pool2d(F.pad(x, (0, right, 0, below)), *window), rtol=0, atol=0, equal_nan=True)


def check_functions(draw):
    x = 4 * torch.randn(2, draw.randint(1, 9), 3, draw.choice([1, 7, 33, 700]))
    x = draw.choice([x, x.mT, x.contiguous(memory_format=torch.channels_last)])
    x[0, 0, 0, 0] = torch.nan
    share = x / 8 + 0.5  # some lie beyond 0 and 1
    expected = {
        "silu": (x, F.silu(x.double())),
        "gelu": (x, F.gelu(x.double())),
        "sigmoid": (x, x.double().sigmoid()),
        "softmax": (x, x.double().softmax(-1)),
        "logit": (share, share.logit(1e-5)),
    }
    for name, (argument, exact) in expected.items():
        assert_close(functional.function(name, argument), exact.float(), rtol=2e-6, atol=5e-7, equal_nan=True)


CHECKS = [
    check_direct,
    check_winograd,
    check_surroundings,
    check_linear,
    check_packed_linear,
    check_attention,
    check_layer_norm,
    check_max_pool,
    check_functions,
]


def run_check(check, seed):
    torch.manual_seed(seed)
    check(random.Random(seed))
