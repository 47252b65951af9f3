"""The dense C++ kernels against torch in float64. ci/sanitize.sh runs this file under AddressSanitizer."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from accel_detr.cpu import CpuBackend, convolution, functional, native
from accel_detr.cpu.convolution import NativeConv
from accel_detr.reference.convolution import FoldedConv
from tests.support import dense
from tests.support.dense import assert_exact, check_conv, needs_dense_kernels, random_conv
from tests.support.ops import RecordedOps


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("check", dense.CHECKS)
def test_random_problems(check, seed):
    dense.run_check(check, seed)


@pytest.mark.parametrize(
    ("conv", "shape", "kernel"),
    [
        ({"inputs": 512, "outputs": 40, "stride": (2, 2)}, (1, 512, 9, 9), "convolve"),
        ({"inputs": 32, "outputs": 32, "dilation": (2, 2)}, (1, 32, 9, 9), "convolve"),
        ({"inputs": 32, "outputs": 40}, (1, 32, 9, 9), "convolve"),
        ({"inputs": 3, "outputs": 8, "kernel": (16, 16), "stride": (16, 16)}, (1, 3, 32, 48), "convolve"),
        ({"inputs": 32, "outputs": 64}, (2, 32, 67, 61), "convolve_winograd"),
        ({"inputs": 288, "outputs": 256}, (1, 288, 5, 9), "convolve_winograd"),
    ],
    ids=["several groups of panels", "dilated", "odd channels", "patches", "several blocks", "deep"],
)
def test_each_way_of_dividing_the_work(threads, conv, shape, kernel):
    threads(1)
    check_conv(random_conv(**conv), shape, kernel)


@pytest.mark.parametrize("openmp", [True, False])
def test_results_are_the_same_bit_for_bit_on_any_number_of_threads(threads, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(native, "_torch_fork_join", lambda: None)
    image, tokens, heads = torch.randn(1, 32, 81, 83), torch.randn(1100, 40), torch.randn(3, 1, 2, 130, 8)
    winograd, direct = NativeConv(random_conv(32, 32)), NativeConv(random_conv(32, 20, stride=(2, 2)))

    def run():
        linear = functional.linear(tokens, tokens[:70], None, None)
        return winograd(image), direct(image), linear, functional.attention(*heads, None, 0.5)

    threads(1)
    first = run()
    for count in (2, 3, 9):
        threads(count)
        assert_close(run(), first, rtol=0, atol=0)


@pytest.mark.parametrize("activation", dense.ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    far = torch.tensor([0, 1e-30, 59, 61, 88, 104, 1e4, 1e30, torch.nan])
    x = torch.cat([torch.linspace(-20, 20, 4001), far, -far])[:, None]
    exact = dense.activated(activation, x.double()).expand(-1, 32)
    actual = functional.linear(x, torch.ones(32, 1), None, activation)
    assert_close(actual, exact.float(), rtol=1e-6, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("stride", [1, 2])
def test_nan_survives_relu_and_stays_in_its_image(stride):
    x = torch.randn(2, 32, 9, 9)
    x[0, 5, 8, 8] = torch.nan
    y = NativeConv(random_conv(32, 32, stride=(stride, stride), activation="relu"))(x)
    assert y[0, :, -1, -1].isnan().all()
    assert y[1].isfinite().all()


def test_attention_at_its_extremes():
    query, key, value = torch.randn(3, 1, 1, 50, 8)
    mask = torch.zeros(50, 50)
    mask[0], mask[1], mask[2, 3], mask[3, 49] = -torch.inf, torch.finfo(mask.dtype).min, 1e4, 1e4
    query[..., 4, 0] = torch.nan
    output = functional.attention(query, key, value, mask, 1.0)[0, 0]
    assert_exact(output[:4], torch.stack([torch.zeros(8), value[0, 0].mean(0), value[0, 0, 3], value[0, 0, 49]]))
    assert output.isnan().any(-1).tolist() == [index == 4 for index in range(50)]


@pytest.mark.parametrize("residual", [torch.ones(1, 8, 1, 1), torch.ones(1, 8, 5, 5).double()])
def test_a_residual_that_broadcasts_or_promotes(residual):
    conv, x = random_conv(4, 8, activation="relu"), torch.randn(1, 4, 5, 5)
    assert_close(NativeConv(conv)(x, residual, True), conv(x, residual), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 3, 8, 8), r"4 input channels and a 3x3 kernel cannot take an input of shape \[1, 3"),
        (torch.ones(1, 4, 2, 8), r"cannot take an input of shape \[1, 4, 2"),
        (torch.ones(1, 4, 8, 8, device="meta"), "cannot take an input on meta"),
    ],
)
def test_a_wrong_input_is_named(x, message):
    with pytest.raises(RuntimeError, match=message):
        NativeConv(random_conv(4, 8, padding=(0, 0)))(x)


def test_what_is_left_to_onednn():
    grouped = FoldedConv(torch.ones(8, 2, 3, 3), torch.ones(8), (1, 1), (1, 1), (1, 1), 4)
    assert convolution.fits(random_conv(8, 8, (7, 7)))
    assert not any(map(convolution.fits, [grouped, random_conv(8, 8, (8, 8)), random_conv(8, 8).to(torch.bfloat16)]))


def test_results_can_be_edited_in_place_with_gradients():
    """As when a head is trained on features that were made under no_grad. torch forbids that for views."""
    with torch.no_grad():
        conv = NativeConv(random_conv(32, 32))
        features = conv(torch.randn(1, 32, 96, 96))
        results = (
            features,
            functional.max_pool(features, 1, 1, 0),
            functional.linear(torch.ones(9000, 1), torch.ones(32, 1), None, None),
        )
    for result in results:
        gain = torch.ones((), requires_grad=True)
        result.add_(gain).sum().backward()
        assert gain.grad == result.numel()


@needs_dense_kernels
@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("linear", [(64, 8), (32, 9), None]),
        ("linear", [(64, 8), (32, 8), (31,)]),
        ("add_layer_norm", [(4, 32), (5, 32), (32,), (32,), 1e-5]),
        ("add_layer_norm", [(4, 32), (4, 32), (32,), (16,), 1e-5]),
        ("attention", [(1, 2, 64, 8), (1, 2, 9, 7), (1, 2, 9, 8), None, 1.0, 0.0]),
        ("attention", [(1, 2, 64, 8), (1, 2, 9, 8), (1, 2, 9, 8), (64, 8), 1.0, 0.0]),
        ("max_pool", [(1, 32, 1, 1), 3, 1, 0]),
    ],
)
def test_shapes_that_do_not_match_never_reach_a_kernel(method, arguments):
    with torch.no_grad(), pytest.raises(RuntimeError):
        getattr(CpuBackend(), method)(*(torch.ones(a) if isinstance(a, tuple) else a for a in arguments))


@needs_dense_kernels
def test_only_plain_fp32_inference_reaches_a_kernel():
    backend, x, weight = CpuBackend(), torch.randn(2, 64, 8), torch.randn(32, 8)

    def kernel_calls(x, weight):
        with RecordedOps() as ops:
            assert_close(backend.linear(x, weight, None), F.linear(x, weight))
        return ops.count("accel_detr_cpu::linear")

    assert kernel_calls(x, weight) == 1
    assert kernel_calls(x.clone().requires_grad_(), weight) == kernel_calls(x, weight.clone().requires_grad_()) == 0
    with torch.no_grad():
        assert kernel_calls(x, weight) == 1
        assert kernel_calls(x.double(), weight.double()) == kernel_calls(x[:, :3], weight) == 0
        assert_close(torch.vmap(lambda row: backend.linear(row, weight, None))(x), F.linear(x, weight))
        with torch.autocast("cpu", torch.bfloat16):
            assert kernel_calls(x, weight) == 0
