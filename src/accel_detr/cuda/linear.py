"""A linear layer with its ReLU inside cuBLAS's kernel. GELU stays outside, since cuBLAS only has an approximation."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from accel_detr.common.autocast import without_autocast
from accel_detr.reference.linear import FoldedLinear


def prepare(linear: FoldedLinear) -> Callable[[Tensor], Tensor] | None:
    weight, bias = linear.weight, linear.bias
    if linear.activation != "relu" or bias is None or torch.cuda.is_current_stream_capturing():
        return None
    # Its ReLU may turn NaN into 0, which must not hide weights that have diverged.
    if not (_epilogue_is_right(weight.device, weight.dtype) and linear.is_finite()):
        return None
    return lambda x: _product_with_relu(x, weight, bias)


def _product_with_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], weight.shape[0])


@cache
def _epilogue_is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether the fused product and ReLU gives right results. The operator is private to torch."""
    values = torch.arange(48 * 16, dtype=torch.float32, device=device).sin().view(48, 16).to(dtype)
    x, linear = values[:24], FoldedLinear(values[24:40], values[40], "relu")
    try:
        with without_autocast(device):
            return torch.allclose(_product_with_relu(x, linear.weight, values[40]), linear(x), 0.03, 0.03)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError):
        return False
