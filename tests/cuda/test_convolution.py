"""Our epilogue and cuDNN's fused convolution, and the choice between them."""

import functools

import pytest
import torch
from torch.testing import assert_close

from accel_detr.common.precision import Precision
from accel_detr.cuda import CudaBackend, convolution
from accel_detr.reference.convolution import FoldedConv
from tests.cuda.emulator import runtime
from tests.support.ops import RecordedOps


@pytest.fixture
def conv(gpu, monkeypatch):
    monkeypatch.setattr(convolution, "_verdicts", {})
    weight, bias = torch.randn(8, 8, 1, 1, device=gpu), torch.randn(8, device=gpu)
    return FoldedConv(weight, bias, (1, 1), (0, 0), (1, 1), 1, "relu")


def calls_of_cudnns_fusion(fused, conv, side=4):
    x = torch.randn(1, 8, side, side, device=conv.weight.device)
    with RecordedOps() as ops:
        actual = fused(x)
    assert_close(actual, conv(x), rtol=1e-3, atol=1e-3)
    return ops.count("cudnn_convolution_relu")


def failing_with(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 1), (16, 2)])
def test_convolutions(gpu, activation, channels, groups):
    weight, bias, x = (torch.randn(s, device=gpu) for s in ((8, channels // groups, 3, 2), 8, (2, channels, 9, 11)))
    conv = FoldedConv(weight, bias, (2, 1), (1, 2), (1, 2), groups, activation)
    fused = convolution.fuse(conv)
    for residual in (None, torch.randn_like(conv(x)), torch.randn(1, 8, 1, 1, device=gpu)):
        before = None if residual is None else residual.clone()
        assert_close(fused(x, residual), conv(x, residual), rtol=1e-3, atol=1e-3)
        assert_close(residual, before)
    assert fused._in_cudnn == ((activation, channels, groups) == ("relu", 16, 1))


@pytest.mark.parametrize(("delay", "calls", "verdict"), [(0, 1, "was faster for 2"), (2, 0, "was slower for 2")])
def test_each_size_is_timed_once_and_takes_the_faster_route(emulator, conv, monkeypatch, delay, calls, verdict):
    fused, original = convolution.fuse(conv), torch.cudnn_convolution_relu

    def delayed(*arguments):
        runtime.Event.now += delay
        return original(*arguments)

    monkeypatch.setattr(torch, "cudnn_convolution_relu", delayed)
    timed = 1 + convolution._TIMED_CALLS + calls
    assert [calls_of_cudnns_fusion(fused, conv, side) for side in (4, 4, 5, 8)] == [timed, calls, calls, timed]
    assert verdict in CudaBackend().kernels_for(Precision.FP16)


def test_nothing_is_timed_during_a_capture(emulator, conv, monkeypatch):
    fused = convolution.fuse(conv)
    monkeypatch.setattr(runtime._state, "capturing", True, raising=False)
    assert calls_of_cudnns_fusion(fused, conv) == 0
    assert convolution.summary() is None


def test_deterministic_mode_takes_the_plain_route(conv, monkeypatch, request):
    monkeypatch.setattr(convolution, "_cudnn_is_faster", lambda *_: True)
    fused = convolution.fuse(conv)
    assert calls_of_cudnns_fusion(fused, conv) == 1
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "deterministic", True)
        assert calls_of_cudnns_fusion(fused, conv) == 0
    request.addfinalizer(functools.partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert calls_of_cudnns_fusion(fused, conv) == 0


def test_a_missing_engine_costs_that_size_only_and_is_reported(conv, monkeypatch):
    fused = convolution.fuse(conv)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cudnn_convolution_relu", failing_with(RuntimeError("unable to find an engine")))
        assert calls_of_cudnns_fusion(fused, conv) == 0
    assert calls_of_cudnns_fusion(fused, conv) == 0
    assert calls_of_cudnns_fusion(fused, conv, side=8) > 0
    assert "had no engine for 1" in convolution.summary()


def test_running_out_of_memory_is_no_verdict_on_cudnn(conv, monkeypatch):
    fused = convolution.fuse(conv)
    convolution._cudnn_is_right.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cudnn_convolution_relu", failing_with(torch.OutOfMemoryError()))
        for work in (lambda: calls_of_cudnns_fusion(fused, conv), lambda: convolution.fuse(conv)):
            with pytest.raises(torch.OutOfMemoryError):
                work()
    assert calls_of_cudnns_fusion(convolution.fuse(conv), conv) > 0


def test_an_engine_that_reads_its_uninitialised_output_fails_the_check(emulator, monkeypatch):
    freed, fill, original = [], torch.full_like, torch.cudnn_convolution_relu
    monkeypatch.setattr(torch, "full_like", lambda *args: freed.append(fill(*args)) or freed[-1])
    assert convolution._cudnn_is_right.__wrapped__(emulator, torch.float32)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *args: original(*args) + 0 * freed[-1])
    assert not convolution._cudnn_is_right.__wrapped__(emulator, torch.float32)


def test_diverged_weights_show(conv):
    conv.weight[0] = torch.nan
    assert convolution.fuse(conv)(torch.randn(1, 8, 4, 4, device=conv.weight.device)).isnan().any()
