"""Every int8 row, against integer arithmetic and float64. ci/sanitize.sh runs this file under AddressSanitizer."""

import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from accel_detr.common.precision import Precision
from accel_detr.cpu import bindings, kernel_choice, kernel_table, packed_weights
from accel_detr.cpu.convolution import NativeConv
from accel_detr.cpu.linear import NativeLinear
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.linear import FoldedLinear
from accel_detr.reference.steps import Surroundings
from tests.support.dense import ACTIVATIONS, activated, random_conv
from tests.support.ops import RecordedOps
from tests.support.rows import EMULATED


@pytest.fixture(autouse=True, params=["native", *EMULATED])
def levels(request, use_rows):
    """The largest integer that an activation becomes."""
    use_rows(request.param)
    return 2 ** kernel_table.rows()[kernel_table.best("int8", 1)].input_bits - 1


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def in_float64(conv, x, residual=None):
    return conv.to(torch.float64)(x.double(), None if residual is None else residual.double())


def random_geometry(draw):
    kernel, stride, padding, dilation = (
        tuple(draw.choices(values, k=2)) for values in ([1, 1, 1, 3], [1, 1, 2], [0, 0, 1], [1, 1, 2])
    )
    size = (draw.randint(1, 2), draw.randint(5, 12), draw.choice([5, 13, 70]))
    return draw.choice([2, 32, 45, 64, 136]), draw.choice([1, 16, 33, 64, 128]), kernel, stride, padding, dilation, size


@pytest.mark.parametrize("seed", range(25))
def test_integers_that_need_no_rounding_give_the_integer_result_bit_for_bit(levels, seed, monkeypatch):
    monkeypatch.setattr(packed_weights, "_input_gains", lambda weights: torch.ones(weights.shape[-1]))
    torch.manual_seed(seed)
    inputs, outputs, kernel, *geometry, (batch, height, width) = random_geometry(random.Random(seed))
    weight = torch.randint(-25, 26, (outputs, inputs, *kernel))
    weight[:, 0] = 127 * (2 * torch.randint(2, weight[:, 0].shape) - 1)  # so that every scale is 1
    x = torch.randint(levels + 1, (batch, inputs, height, width))
    x[:, 0], x[:, 1] = 0, levels
    scales = (batch, 1, height, width if kernel[1] == 1 or levels < 255 else 1)  # a line's pixels may share theirs
    x = (x - seed % 3 // 2 * torch.randint(levels, scales)) * 2 ** torch.randint(3, scales)
    bias = torch.randint(-99, 99, (outputs,))

    conv = NativeConv(FoldedConv(weight.float(), bias.float(), *geometry, 1), "int8")
    exact = F.conv2d(x.double(), weight.double(), bias.double(), *geometry)  # whole numbers, far below 2^53
    with RecordedOps() as ops:
        assert torch.equal(conv(x.float()).double(), exact)
    assert ops.count("convolve_int8") == 1
    assert torch.equal(conv(x.bfloat16()).double(), exact)


@pytest.mark.parametrize("seed", range(15))
def test_random_problems(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    inputs, *geometry, (batch, height, width) = random_geometry(draw)
    conv = random_conv(inputs, *geometry, draw.choice(ACTIVATIONS))
    own, others = draw.choices(packed_weights.FLOATS, k=2)
    x, native = torch.randn(batch, inputs, height, width).to(others), NativeConv(conv, "int8", own)
    assert native(x).dtype == own
    assert error(native(x), in_float64(conv, x)) < 0.03
    residual = torch.randn(conv.output_shape(x)).to(
        draw.choice(packed_weights.FLOATS), memory_format=torch.channels_last
    )
    exact = in_float64(conv, x, residual)
    assert error(native(x, residual), exact) < 0.03
    assert error(native(x, residual, True), exact) < 0.03


@pytest.mark.parametrize("seed", range(4))
def test_the_worst_input_for_any_weights_does_not_overflow(seed):
    """Each pixel is at its peak exactly where one column's weights are positive, or negative."""
    torch.manual_seed(seed)
    signs = (torch.rand(64, 512) < torch.linspace(0, 1, 64)[:, None]) * 2.0 - 1
    weight = signs * (1 if seed == 0 else torch.rand(64, 512) ** seed)
    x = torch.cat([signs > 0, signs < 0]).float()
    conv = FoldedConv(weight[..., None, None], torch.zeros(64), (1, 1), (0, 0), (1, 1), 1)
    actual = NativeConv(conv, "int8")(x[..., None, None]).flatten(1)
    assert ((actual - x @ weight.T).abs() < 0.02 * weight.abs().sum(1)).all()


@pytest.mark.parametrize("kernel", [(1, 1), (3, 3)])
def test_a_pixel_depends_on_nothing_but_what_it_reads(threads, kernel):
    """Not on its batch, on how the work is divided, or on the size of the others."""
    conv = NativeConv(random_conv(2100 if kernel == (1, 1) else 40, 130, kernel, padding=(0, 0)), "int8")
    x = torch.randn(3, conv._conv.weight.shape[1], 12, 12) * torch.tensor([1, 1e6, 1e-6])[:, None, None, None]
    threads(1)
    together = conv(x)
    for count in (1, 2, 5):
        threads(count)
        assert torch.equal(torch.cat([conv(image[None]) for image in x]), together)


@pytest.mark.parametrize("channel", [0, 31, 44])
@pytest.mark.parametrize("dtype", packed_weights.FLOATS)
def test_zeros_give_the_bias_and_a_broken_pixel_stays_broken_and_alone(channel, dtype):
    conv = random_conv(45, 64, (1, 1), padding=(0, 0), activation="relu")
    x = torch.randn(1, 45, 1, 24)
    x[0, channel, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    x[..., 3], x[..., 4], x[..., 5], x[..., 6] = 0, 1e-40, 3.0, 1e30
    y, exact = NativeConv(conv, "int8", dtype)(x), in_float64(conv, x)
    assert y[..., :3].isnan().all()
    assert_close(y[0, :, 0, 3], conv.bias.relu().to(dtype), rtol=0, atol=1e-12)
    assert all(error(y[..., pixel], exact[..., pixel]) < 0.04 for pixel in range(3, 24))


def test_channels_of_very_different_sizes_and_dead_ones():
    sizes = torch.logspace(-1.5, 1.5, 64)[:, None, None]
    conv, x = random_conv(64, 32), torch.randn(1, 64, 9, 9) * sizes
    conv.weight.div_(sizes)
    conv.weight[:, 5], conv.weight[7] = 0, 0
    assert error(NativeConv(conv, "int8")(x), in_float64(conv, x)) < 0.15
    conv.weight.zero_()
    assert_close(NativeConv(conv, "int8")(x), conv(x))


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_an_offset_that_all_tokens_share_costs_no_accuracy(activation):
    linear = FoldedLinear(torch.randn(96, 64) / 8, torch.randn(96), activation, Precision.INT8)
    x = torch.randn(2, 100, 64)
    x[0, :, 3] += 300
    exact = F.linear(x.double(), linear.weight.double(), linear.bias.double())
    native = NativeLinear(linear)
    assert (native(x) - activated(activation, exact)).abs().max() < 0.15
    assert torch.equal(native(x[1:]), native(x)[1:])
    spoilt = x.clone()
    spoilt[:, 0], spoilt[:, 3] = torch.nan, 1e4 * x[:, 3]
    assert (native(spoilt) - activated(activation, exact))[:, 4:].abs().max() < 0.15
    assert error(native(x[1].view(5, 2, 10, 64)).view(100, 96), activated(activation, exact[1])) < 0.03


@pytest.mark.parametrize(("depth", "parts"), [(1536, 4), (768, 2), (1120, 1)])
def test_an_outlier_coarsens_only_its_part_of_a_token(depth, parts):
    x, weight, residual = F.gelu(torch.randn(2, 37, depth)), torch.randn(64, depth), torch.randn(2, 37, 64)
    x[..., 5], weight[:, 5] = 300, 0
    exact = residual + F.linear(x.double(), weight.double())
    whole, cut = (
        NativeLinear(FoldedLinear(weight, None, None, Precision.INT8, reads_outliers=has_outliers))
        for has_outliers in (False, True)
    )
    whole._product._gains.fill_(1)  # a gain would hide this outlier, whose weights are zeros
    ratio = error(cut.added_to(residual, x), exact) / error(whole.added_to(residual, x), exact)
    assert ratio == pytest.approx(parts**-0.5, rel=0.15)
    assert torch.equal(cut(x[1:, ::2]), cut(x)[1:, ::2])


def test_what_stays_in_float():
    def kernels(conv):
        with RecordedOps() as ops:
            kernel_choice.fuse(FoldedConv(**vars(conv) | {"precision": Precision.INT8}), Surroundings())(
                torch.ones(1, conv.weight.shape[1], 9, 9)
            )
        return [func.name().partition("::")[2] for func, *_ in ops.named("accel_detr_cpu")]

    has_bf16, broken = not kernel_choice.problem(Precision.BF16), random_conv(128, 32, stride=(2, 2))
    assert kernels(broken) == ["convolve_int8"]
    broken.weight[3, 3] = torch.nan
    assert kernels(broken) == ["convolve"]
    assert kernels(random_conv(3, 64, (7, 7))) == ["convolve_bf16" if has_bf16 else "convolve"]
    assert kernels(random_conv(16, 8, (2, 2))) == ["convolve_bf16" if has_bf16 else "convolve"]
    assert kernel_choice.map_type(Precision.INT8, True, 16) == (torch.bfloat16 if has_bf16 else torch.float32)
    has_vnni = kernel_table.rows()[kernel_table.best("int8", 1)].input_bits == 8
    assert kernels(random_conv(64, 64)) == ["convolve_int8" if has_vnni else "convolve_winograd"]


def test_winograd_from_compact_weights():
    conv, x = random_conv(192, 192), torch.randn(1, 192, 6, 9).bfloat16()
    native = NativeConv(FoldedConv(**vars(conv) | {"precision": Precision.INT8}))
    assert native._product._weights.nbytes == conv.weight.nbytes // 2
    conv.weight.copy_(conv.weight.bfloat16())
    assert error(native(x), in_float64(conv, x)) < 1e-5


@pytest.mark.parametrize("dtype", packed_weights.FLOATS)
@pytest.mark.parametrize(("tokens", "depth"), [(64, 64), (100, 45), (257, 7)])
def test_the_centre_is_the_median_of_evenly_spaced_tokens(tokens, depth, dtype):
    x, weight, bias = torch.randn(tokens, depth).round(decimals=1).to(dtype), torch.randn(70, depth), torch.randn(70)
    x[:, 2] = torch.nan
    centre, result = torch.empty(depth), torch.empty(70)
    bindings.centre_tokens(x, weight, bias, centre, result)
    assert torch.equal(centre, x[:: tokens // 32][:32].float().median(0).values.nan_to_num())
    assert_close(result, weight @ centre + bias)


@pytest.mark.parametrize("geometry", [((3, 3), (1, 1), (1, 1)), ((1, 5), (2, 2), (0, 4)), ((3, 2), (1, 3), (2, 0))])
def test_padding_is_zero_in_lines_that_have_negative_values(geometry):
    conv, x = random_conv(64, 64, *geometry), torch.randn(2, 64, 5, 9) - 2
    assert error(NativeConv(conv, "int8")(x), in_float64(conv, x)) < 0.03
