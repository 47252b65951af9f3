"""The bf16 rows, against float64. ci/sanitize.sh runs this file under AddressSanitizer."""

import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from accel_detr.cpu import functional
from accel_detr.cpu.convolution import NativeConv
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.norm import SummedNorm
from tests.support.dense import ACTIVATIONS, random_conv
from tests.support.ops import RecordedOps


@pytest.fixture(autouse=True, params=["native", "AVX-512 VNNI", "AMX"])
def _rows(request, use_rows):
    use_rows(request.param, "bf16")


def assert_rounded_once(actual, exact, slack=1e-4):
    assert actual.dtype == torch.bfloat16
    assert_close(actual.double(), exact, rtol=2**-8, atol=slack)


def test_gelu_over_its_whole_range():
    far = torch.tensor([0, 1e-30, 59, 88, 104, 1e4, 1e30])
    x = torch.cat([torch.linspace(-20, 20, 4001), far, -far]).bfloat16().view(1, 1, -1, 1)
    conv = random_conv(32, 32, (1, 1), padding=(0, 0), activation="gelu").to(torch.bfloat16)
    conv.weight.copy_(torch.eye(32).view(32, 32, 1, 1))
    conv.bias.zero_()
    x = x.expand(1, 32, -1, 1)
    assert_rounded_once(NativeConv(conv, "bf16", torch.bfloat16)(x), F.gelu(x.double()), slack=2e-5)


@pytest.mark.parametrize("seed", range(20))
def test_convolutions(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    if seed % 4:
        geometry = (tuple(draw.choices(values, k=2)) for values in ([1, 3], [1, 2], [0, 1], [1, 2]))
        number_format, sizes = "bf16", (draw.choice([2, 6, 32, 70]), draw.choice([5, 32, 64, 100]), *geometry)
    else:
        number_format, sizes = "fp32", draw.choice([(32, 64), (3, 64, (7, 7))])
    conv = random_conv(*sizes, activation=draw.choice(ACTIVATIONS)).to(torch.bfloat16)
    x, native = torch.randn(2, sizes[0], 9, 31).bfloat16(), NativeConv(conv, number_format, torch.bfloat16)
    with RecordedOps() as ops:
        assert_rounded_once(native(x), conv.to(torch.float64)(x.double()))
    assert ops.count("convolve_bf16") == (number_format == "bf16")
    residual = torch.randn(conv.output_shape(x)).to(torch.bfloat16, memory_format=torch.channels_last)
    exact = conv.to(torch.float64)(x.double(), residual.double())
    assert_rounded_once(native(x, residual, True), exact)


def test_results_round_as_torch_rounds_them():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 3.4e38, torch.inf, torch.nan, 0])
    bias = torch.cat([ties, torch.tensor([-1], dtype=torch.int32).view(torch.float32), torch.randn(120)])
    conv = FoldedConv(torch.zeros(128, 2, 1, 1), bias, (1, 1), (0, 0), (1, 1), 1)
    y = NativeConv(conv, "bf16", torch.bfloat16)(torch.ones(1, 2, 1, 13))
    assert_close(y, bias.bfloat16()[None, :, None, None].expand_as(y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(20))
def test_attention(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    queries, keys, depth, width = (draw.choice(n) for n in ([48, 101], [1, 7, 32, 75], [2, 32, 50], [3, 32, 64]))
    query, key, value = (
        torch.randn(2, rows, 3, columns).bfloat16().transpose(1, 2)
        for rows, columns in ((queries, depth), (keys, depth), (keys, width))
    )
    mask = draw.choice([None, torch.randn(2, 1, 1, keys).bfloat16()])
    if mask is not None:
        mask[..., 1::3] = torch.finfo(mask.dtype).min
    exact = (query.double() @ key.double().mT * 0.2 + (0 if mask is None else mask)).softmax(-1) @ value.double()
    assert_rounded_once(
        functional.attention(query, key, value, mask, 0.2), exact, slack=0.01
    )  # the weights are bf16 too
    assert functional.attention(query[..., 1:], key[..., 1:], value, mask, 0.2) is None


def test_layer_norm_and_pooling():
    (x, residual), (gain, shift) = torch.randn(2, 70, 64).bfloat16(), torch.randn(2, 64)
    exact = F.layer_norm(x.double() + residual, (64,), gain.double(), shift.double())
    assert_rounded_once(functional.layer_norm(SummedNorm(x, residual, gain, shift, 1e-5), x.dtype), exact)
    image = x.view(1, 7, 10, 64).permute(0, 3, 1, 2)
    image[0, 1, 2, 2] = torch.nan
    assert_close(functional.max_pool(image, 3, 2, 1), F.max_pool2d(image, 3, 2, 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("channels", "side"), [(3, 7), (3, 3), (1, 3), (4, 2)])
def test_a_first_layer_reads_whole_rows_of_the_image(channels, side):
    conv = random_conv(channels, 32, (side, side), (2, 1), (side // 2, side // 2)).to(torch.bfloat16)
    x = torch.randn(2, channels, 9, 31).bfloat16()
    assert_rounded_once(NativeConv(conv, "bf16", torch.bfloat16)(x.float()), conv.to(torch.float64)(x.double()))
