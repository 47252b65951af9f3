"""Assertions that hold an optimized model to a stock one."""

import torch

from accel_detr.bench.agreement import compare_outputs
from tests.support.tiny import padded_batch


@torch.no_grad()
def assert_same_outputs(stock, optimized, inputs=None):
    inputs = padded_batch(stock) if inputs is None else inputs
    differences = compare_outputs(lambda: stock(**inputs), lambda: optimized(**inputs), half=False)
    assert differences
    assert all(gap.largest <= gap.allowed for gap in differences.values()), differences


def assert_same_gradients(stock, optimized, tolerance=2e-3):
    expected = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    actual = {name: p.grad for name, p in optimized.named_parameters() if p.grad is not None}
    assert expected.keys() == actual.keys()
    # Some gradients, such as those of key biases, are zero but for rounding.
    floor = 1e-4 * torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    assert floor > 0
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * (gradient.norm() + floor), name
