"""Leaving out the products of zeros changes no result. ci/sanitize.sh runs this file under AddressSanitizer."""

import random

import pytest
import torch

from accel_detr.cpu import functional
from accel_detr.cpu.convolution import NativeConv
from tests.support.dense import random_conv


@pytest.fixture(params=["native", "AVX-512 VNNI", "AVX-VNNI"])
def rows(request):
    return request.param


@pytest.mark.parametrize("number_format", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("seed", range(6))
def test_sparse_integers_give_the_exact_result(use_rows, rows, number_format, seed, monkeypatch):
    use_rows(rows, number_format)
    monkeypatch.setattr("accel_detr.cpu.packed_weights._input_gains", lambda weights: torch.ones(weights.shape[-1]))
    monkeypatch.setattr("accel_detr.cpu.convolution.suits_winograd", lambda _: False)
    torch.manual_seed(seed)
    draw = random.Random(seed)
    channels, side = draw.choice([(128, 3), (200, 1), (1030, 1), (544, 3)])
    conv = random_conv(channels, draw.choice([33, 64]), (side, side))
    conv.weight.random_(-3, 4)[:, 0] = 127
    conv.bias.round_()
    # Dense and sparse stretches of pixels, and empty ones.
    share = torch.tensor([0.02, 1, 0, 0.2, 0.01])[torch.arange(140) // 9 % 5].view(7, 20)
    x = (torch.rand(2, channels, 7, 20) < share) * 1.0
    exact = conv.to(torch.float64)(x.double())
    assert torch.equal(NativeConv(conv, number_format)(x).round().double(), exact)


def test_zeros_are_left_out_but_a_broken_weight_still_shows(use_rows, rows, threads):
    use_rows(rows, "fp32")
    threads(1)
    x, weight = torch.randn(96, 256).relu(), torch.randn(64, 256)
    x[:, 100:], weight[5, 200] = 0, torch.nan
    is_broken = functional.linear(x, weight, None, None).isnan()
    assert is_broken[0].nonzero().tolist() == [[5]]
    assert not is_broken[12:].any()
