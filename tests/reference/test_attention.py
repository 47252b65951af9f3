import pytest
import torch
from torch.testing import assert_close

from accel_detr.backend import Backend
from accel_detr.cpu import CpuBackend
from accel_detr.reference.attention import attention_with_weights


@pytest.mark.parametrize("backend", [Backend(), CpuBackend()], ids=lambda backend: backend.name)
@pytest.mark.parametrize("value_width", [4, 8, 16])
@pytest.mark.parametrize("mask_shape", [None, (2, 1, 1, 7), (2, 1, 5, 7), (5, 7)])
def test_backends_equal_the_written_out_form(backend, value_width, mask_shape):
    tensors = [torch.randn(2, 3, *shape, requires_grad=True) for shape in ((5, 8), (7, 8), (7, value_width))]
    mask = None if mask_shape is None else (torch.rand(mask_shape) < 0.3) * -1e9
    expected, weights = attention_with_weights(*tensors, mask, 0.3, 0.0)
    actual = backend.attention(*tensors, mask, 0.3, 0.0)
    upstream = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, tensors, upstream), torch.autograd.grad(expected, tensors, upstream))
    assert_close(weights.sum(-1), torch.ones(2, 3, 5))
