"""Our convolutions and linear layers on both of their routes, against torch in float64."""

import itertools
import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import accel_detr
from accel_detr.cuda import CudaBackend, launching, linear, products, routes, settings
from accel_detr.cuda.convolution import CudaConv
from accel_detr.cuda.products import Kind
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.linear import FoldedLinear
from accel_detr.reference.steps import Surroundings
from tests.support.ops import RecordedOps
from tests.support.tiny import stock_model

HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32
KINDS = {
    "fp16": Kind(HALF, HALF),
    "bf16": Kind(BRAIN, BRAIN),
    "tf32": Kind(FULL, FULL),
    "fp32": Kind(FULL, FULL, splits=True),
    "fp16 gathered": Kind(HALF, HALF, gathers=True),
    "fp32 gathered": Kind(FULL, FULL, gathers=True, splits=True),
    "fp16 to fp32": Kind(HALF, FULL),
}
ACTIVATIONS = {None: lambda y: y, "relu": F.relu, "silu": F.silu, "gelu": F.gelu}


def assert_near(actual, exact, roundings=1):
    """Each result is rounded once, or on the library's route twice, and the sums are in fp32."""
    slack = roundings * torch.finfo(actual.dtype).eps
    largest = exact.nan_to_num(0, 0, 0).abs().max().item()
    atol = largest * (2e-6 + (roundings - 1) * slack)
    assert_close(actual.cpu().double(), exact, rtol=slack, atol=atol, equal_nan=True)


def programs_run(ops):
    return [arguments[3].split()[0] for _, arguments, _ in ops.named("accel_detr_cuda::convolve")]


def as_slice(x, before, device):
    """The same map between other channels, which are NaN."""
    batch, channels, *sides = x.shape
    whole = launching.new_map((batch, before + channels + 3, *sides), x.dtype, device, aligns_pixels=True)
    return whole.fill_(torch.nan)[:, before : before + channels].copy_(x)


VARIANTS = {
    f"{name}-{tile.rows}x{tile.columns}x{tile.stages}{' in groups' * tile.in_groups}": (kind, tile)
    for name, kind in KINDS.items()
    for tile in products.TILES
    if products.can_run(kind, tile)
}


@pytest.mark.parametrize(("kind", "tile"), VARIANTS.values(), ids=VARIANTS)
def test_every_variant(gpu, kind, tile):
    """Past one tile each way, and with more steps than stages."""
    if not products.suits_gpu(kind, tile, gpu):
        pytest.skip("this GPU cannot run it")
    channels = 84 // kind.element.itemsize * (2 if tile.stages > 4 else 1) + 1
    x = torch.randn(2, channels, 5, tile.rows // 10 + 1).to(kind.element)
    weight, bias = (
        torch.randn(shape).to(kind.element) for shape in ((tile.columns + 5, channels, 3, 2), tile.columns + 5)
    )
    exact = F.conv2d(F.pad(x.double(), (0, 1)), weight.double(), bias.double(), padding=(1, 0))
    residual = torch.randn(exact.shape).to(kind.output)
    rows, window = products.packed(weight.to(gpu), launching.Window(3, 2, padding_y=1))
    layer = launching.Layer(rows, bias.to(gpu), window=window, activation="relu")
    x, y = as_slice(x, 3 if kind.gathers else 8, gpu), as_slice(residual * torch.nan, 8, gpu)
    launching.run(products.program_for(kind, tile), layer, x, as_slice(residual, 0, gpu), y)
    exact = (exact + residual).relu()
    if kind == KINDS["tf32"]:
        assert 1e-4 < (y.cpu() - exact).norm() / exact.norm() < 4e-4
    else:
        assert_near(y, exact)
    assert y._base[:, :8].isnan().all()
    assert y._base[:, 8 + y.shape[1] :].isnan().all()


@pytest.mark.parametrize("route", ["ours", "library"])
@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(gpu, request, monkeypatch, route, seed):
    request.getfixturevalue("own_products")
    if route == "library":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    draw, dtype = random.Random(seed), [HALF, FULL][seed % 2]
    torch.manual_seed(seed)
    channels, outputs = draw.choice([1, 3, 8, 21, 32]), draw.choice([1, 8, 21, 40])
    taps, dilation = (draw.randint(1, 3), draw.randint(1, 4)), (draw.randint(1, 2), draw.randint(1, 2))
    groups = 1
    if seed % 3 == 2:
        groups = channels = outputs = draw.choice([8, 21])
        taps, dilation = (draw.choice([3, 5]),) * 2, (1, 1)
    weight, bias = torch.randn(outputs, channels // groups, *taps).to(dtype) / 4, torch.randn(outputs).to(dtype)
    stride, padding = (draw.randint(1, 2), draw.randint(1, 3)), (draw.randint(0, 2), draw.randint(0, 2))
    rest = (stride, padding, dilation, groups, draw.choice(list(ACTIVATIONS)))
    affine = draw.choice([None, tuple(torch.randn(2))])
    around = Surroundings((draw.randint(0, 1), draw.randint(0, 1)), affine, draw.random() < 0.5)
    x = torch.randn(draw.randint(1, 2), channels, draw.randint(5, 9), draw.randint(7, 9)).to(dtype)

    def exact(residual):
        return around.around(FoldedConv(weight.double(), bias.double(), *rest), x.double(), residual)

    there = Surroundings(around.extra_padding, affine and tuple(t.to(gpu) for t in affine), around.adds_last)
    fused = CudaConv(FoldedConv(weight.to(gpu), bias.to(gpu), *rest, is_private=seed % 4 < 2), there)
    residual = torch.randn(exact(None).shape).to(dtype)
    for summand, before in ((None, None), (residual, draw.choice([0, 3, 8]))):
        given = x.to(gpu) if before is None else as_slice(x, before, gpu)
        out = None if before is None else as_slice(residual * torch.nan, draw.choice([0, 5]), gpu)
        arguments = given, None if summand is None else summand.to(gpu)
        fused(*arguments, out=out)
        with RecordedOps() as ops:
            y = fused(*arguments, out=out)
        assert_near(y, exact(None if summand is None else summand.double()), 1 if route == "ours" else 2)
        assert out is None or y is out
        assert ops.count("aten::convolution") == (route == "library")
        assert route == "library" or programs_run(ops)[-1:] == ["products.cu" if groups == 1 else "windows.cu"]


@pytest.mark.parametrize("dtype", [HALF, FULL], ids=str)
@pytest.mark.parametrize(("side", "stride", "padding"), [(7, 2, 3), (3, 2, 1), (2, 2, 0), (6, 6, 0)])
@pytest.mark.usefixtures("own_products")
def test_an_image_is_read_by_the_rows_of_its_windows(gpu, dtype, side, stride, padding):
    weight, bias, x = torch.randn(16, 3, side, side).to(dtype), torch.randn(16).to(dtype), torch.randn(2, 3, 12, 13)
    x[0, 1, 4, 6] = torch.inf if dtype == HALF else torch.nan  # it must reach no window but its own
    geometry = (stride, stride), (padding, padding), (1, 1), 1
    fused = CudaBackend().fuse_conv(FoldedConv(weight.to(gpu), bias.to(gpu), *geometry))
    for layout in (torch.contiguous_format, torch.channels_last):
        pixels = x.to(gpu, memory_format=layout)
        fused(pixels.nan_to_num(0, 0))
        with RecordedOps() as ops:
            y = fused(pixels)
        assert_near(y, F.conv2d(x.to(dtype).double(), weight.double(), bias.double(), *geometry))
        assert (programs_run(ops), ops.count("copy")) == (["images.cu", "products.cu"], 0)


@pytest.mark.usefixtures("own_products")
def test_what_the_kernels_cannot_take(gpu):
    x, bias = torch.randn(2, 16, 5, 6, device=gpu), torch.randn(8, device=gpu)
    grouped = FoldedConv(torch.randn(8, 8, 3, 2, device=gpu), bias, (1, 1), (1, 1), (1, 1), 2, "relu")
    for conv, residual in (
        (grouped, None),
        (grouped, torch.randn(1, 8, 1, 1, device=gpu)),
        (grouped.to(torch.float64), None),
    ):
        given = x.to(conv.weight.dtype)
        assert_close(CudaBackend().fuse_conv(conv)(given, residual), conv(given, residual), rtol=1e-4, atol=1e-4)
    assert CudaBackend().fuse_conv(grouped)(x[:0]).shape == (0, 8, 5, 7)
    with pytest.raises(RuntimeError, match="16 input channels"):
        CudaBackend().fuse_conv(grouped)(x[:, :8])
    assert not launching.is_addressable(torch.empty(2, 3, 2**14, 2**14, device="meta"))


@pytest.mark.parametrize("dtype", [HALF, BRAIN, FULL], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.usefixtures("own_products")
def test_linear_layers_keep_nan_and_take_extremes(gpu, dtype, activation):
    if not products.has_tensor_cores(Kind(dtype, dtype), gpu):
        pytest.skip("this GPU has no such tensor cores")
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((2, 9, 24), (13, 24), 13))
    prepared = linear.prepare(FoldedLinear(weight.to(gpu), bias.to(gpu), activation))
    prepared(x.to(gpu))
    x[0, 0, 0], x[0, 1] = torch.nan, x[0, 1] * 30
    with RecordedOps() as ops:
        y = prepared(x.to(gpu).transpose(0, 1).contiguous().transpose(0, 1))
    assert_near(y, ACTIVATIONS[activation](F.linear(x.double(), weight.double(), bias.double())))
    assert programs_run(ops) == ["products.cu"]
    assert prepared(x[:0].to(gpu)).shape == (0, 9, 13)


@pytest.mark.usefixtures("own_products")
def test_a_repeated_call_skips_the_choice_and_reads_its_own_input(gpu, monkeypatch):
    weight, choices, choose = torch.randn(16, 24).half(), [], routes.by_fastest
    prepared = linear.prepare(FoldedLinear(weight.to(gpu), None))
    monkeypatch.setattr(routes, "by_fastest", lambda *arguments: choices.append(1) or choose(*arguments))
    misaligned = torch.randn(1 + 9 * 24, device=gpu).half()[1:].view(9, 24)
    inputs = [torch.randn(9, 24), torch.randn(24, 9).T, misaligned, torch.randn(10, 24), torch.randn(10, 24)]
    results = [prepared(x.to(gpu)) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_near(y, F.linear(x.cpu().half().double(), weight.double()))
    assert len(choices) == 2
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    prepared(inputs[-1].to(gpu))
    assert len(choices) == 3


@pytest.mark.usefixtures("own_products")
def test_a_layer_scale_and_a_residual_join_the_product(gpu):
    x, weight, gain, residual = (
        torch.randn(2, 9, 24).half(),
        torch.randn(16, 24).half(),
        torch.randn(16),
        torch.randn(2, 9, 16),
    )
    exact = residual.double() + gain * F.linear(x.double(), weight.double())
    prepared = linear.prepare(FoldedLinear(weight.to(gpu), None))
    arguments = residual.to(gpu), prepared, x.to(gpu), gain.to(gpu)
    CudaBackend().add_scaled_linear(*arguments)
    with RecordedOps() as ops:
        assert_near(CudaBackend().add_scaled_linear(*arguments), exact)
    assert (programs_run(ops), ops.count("addcmul")) == (["products.cu"], 0)


@pytest.mark.usefixtures("own_products")
def test_fp32_is_as_exact_as_torchs_unless_tf32_is_allowed(gpu, monkeypatch):
    x, weight = torch.rand(16, 1024), torch.rand(16, 1024)
    exact = x.double() @ weight.double().T
    prepared = linear.prepare(FoldedLinear(weight.to(gpu), None))

    def error():
        return ((prepared(x.to(gpu)).cpu() - exact) / exact).abs().max()

    assert error() < 1e-6
    monkeypatch.setattr(settings, "products_allow_tf32", lambda: True)
    assert 3e-6 < error() < 1e-4
    assert all(routes._verdicts.values())


@pytest.mark.parametrize("dtype", [HALF, FULL], ids=str)
def test_max_pooling(gpu, dtype):
    for window, extra, channels in itertools.product([(3, 2, 1), (2, 1, 0)], [(0, 0), (1, 1)], [8, 21]):
        x = torch.randn(2, channels, 7, 6).to(dtype) - 1
        x[0, 0, 2, 2] = torch.nan
        exact = F.max_pool2d(F.pad(x.double(), (0, extra[1], 0, extra[0])), *window)
        out = as_slice(exact.to(dtype) * 0, 8, gpu)
        assert CudaBackend().max_pool_padded(as_slice(x, 8, gpu), window, extra, out) is out
        assert_close(out.cpu().double(), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("height", "is_ours"), [(6, True), (7, False)])
@torch.no_grad()
def test_average_pooling_in_a_model(gpu, height, is_ours):
    """With an odd side, the last window hangs over the edge."""
    model = accel_detr.optimize(stock_model("rt-detr", shallow=True), "cuda")
    pool = next(module for module in model.modules() if isinstance(module, torch.nn.AvgPool2d))
    x = torch.randn(2, 21, height, 4).half()
    given = as_slice(x, 8, gpu)
    with RecordedOps() as ops:
        y = pool(given)
    assert_near(y, F.avg_pool2d(x.double(), 2, 2, 0, ceil_mode=True))
    assert programs_run(ops) == ["windows.cu"] * is_ours
