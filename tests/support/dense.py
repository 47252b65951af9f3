"""Random problems for the CPU's dense kernels. Each check holds one to torch in float64, and sees that it ran."""

import random
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from accel_detr.cpu import CpuBackend, functional
from accel_detr.cpu.convolution import NativeConv
from accel_detr.reference.convolution import FoldedConv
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


def check_layer_norm(draw):
    width = draw.choice([32, 96, 256])
    x, residual = torch.randn(2, draw.randint(1, 150), 2, width).transpose(1, 2) + draw.choice([0, 10])
    (gain, shift), eps = torch.randn(width, 2).T, draw.choice([1e-5, 0.1])
    exact = F.layer_norm(x.double() + residual, (width,), gain.double(), shift.double(), eps)
    assert_exact(functional.add_layer_norm(x, residual, gain, shift, eps), exact)
    with mock.patch("accel_detr.cpu.buffers.SMALLEST_POOLED", 1):
        assert_exact(functional.add_layer_norm(x + residual, None, gain, shift, eps), exact)


def check_max_pool(draw):
    side = draw.randint(1, 5)
    window = (side, draw.randint(1, 3), draw.randint(0, side // 2))
    x = torch.randn(draw.randint(1, 2), draw.randint(5, 12), draw.randint(5, 12), 64).permute(0, 3, 1, 2)
    x[:, 0], x[:, 1, 2, 2], x[:, 2, 0, 0] = -torch.inf, torch.nan, torch.inf
    assert_close(functional.max_pool(x, *window), F.max_pool2d(x, *window), rtol=0, atol=0, equal_nan=True)


CHECKS = [check_direct, check_winograd, check_linear, check_attention, check_layer_norm, check_max_pool]


def run_check(check, seed):
    torch.manual_seed(seed)
    check(random.Random(seed))
