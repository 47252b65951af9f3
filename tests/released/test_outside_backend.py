"""A third party's backend, with every method that the release's docs/backends.md offers, in its signature of then."""

from collections import Counter
from importlib.metadata import EntryPoint
from unittest import mock

import pytest
import torch

import accel_detr
from tests.support.checks import assert_same_outputs, assert_same_training
from tests.support.tiny import model_pair, padded_batch


class XpuBackend(accel_detr.Backend):
    name, priority, device_type = "xpu", 15, "cpu"

    def __init__(self):  # it need not call the base class's
        self.calls = Counter()

    def _inherited(self, method):
        self.calls[method] += 1
        return getattr(super(), method)

    def unavailable_reasons(self):
        return []

    def unsupported_options(self):
        return {}

    def has_dense_kernels(self):
        return True

    def supports(self, dtype, device):
        return True

    def attention(self, query, key, value, mask, scale, dropout):
        return self._inherited("attention")(query, key, value, mask, scale, dropout)

    def deformable_attention(self, value, shapes, locations, weights, points, discrete):
        return self._inherited("deformable_attention")(value, shapes, locations, weights, points, discrete)

    def linear_assignment(self, cost, counts):
        return self._inherited("linear_assignment")(cost, counts)

    def fuse_conv(self, conv):
        return self._inherited("fuse_conv")(conv)

    def linear(self, x, weight, bias, activation=None):
        return self._inherited("linear")(x, weight, bias, activation)

    def add_layer_norm(self, x, residual, gain, shift, eps):
        return self._inherited("add_layer_norm")(x, residual, gain, shift, eps)

    def max_pool(self, x, side, stride, padding):
        return self._inherited("max_pool")(x, side, stride, padding)

    def capture(self, function, inputs, sibling):
        self.calls["capture"] += 1
        function(inputs)
        return function

    def compile(self, forward):
        self.calls["compile"] += 1
        return forward


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    point = EntryPoint("xpu", f"{__name__}:XpuBackend", "accel_detr.backends")
    monkeypatch.setattr("accel_detr.registry.entry_points", lambda group: [point])


def test_auto_takes_it_and_calls_each_method():
    stock, optimized = model_pair("deformable-refine", "auto", graphs=True, compile=True)
    for _ in range(2):
        assert_same_outputs(stock, optimized)
    assert_same_training(stock, optimized)
    assert len(optimized._runtime.backend.calls) == 9


def test_its_linear_layers_run_on_it_in_half_precision_too():
    model = model_pair("detr-native", "xpu", precision="bf16")[1]
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    backend = model._runtime.backend
    with torch.no_grad(), mock.patch.object(backend, "linear", wraps=backend.linear) as linear:
        model(**padded_batch(model))
    # Layers that read the same input may come as one.
    assert sum(len(call.args[1]) for call in linear.call_args_list) >= sum(layer.out_features for layer in layers)
