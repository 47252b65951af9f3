"""Matrix products for training. torch gives them to MKL, which on AMD's AVX-512 runs at half of oneDNN's speed."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import is_autocasting
from accel_detr.cpu.functional import fit_a_linear_layer
from accel_detr.reference.hardware import cpu_flags

#: With fewer multiplications, oneDNN's longer call costs more than it saves.
FEWEST_MULTIPLICATIONS = 2**23
_CPU = torch.device("cpu")


def has_slow_blas() -> bool:
    return {"avx512f", "sse4a"} <= cpu_flags() and torch.backends.mkl.is_available()  # only AMD has SSE4a


def pays(multiplications: int) -> bool:
    if multiplications < FEWEST_MULTIPLICATIONS or not has_slow_blas():
        return False
    return bool(torch.backends.mkldnn.enabled) and not is_autocasting(_CPU) and _works()


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices in fp32, without a gradient. The result may be laid out by columns."""
    if not pays(left.numel() * right.shape[1]):
        return left @ right
    if left.stride(1) != 1 and right.shape[1] < left.shape[0]:  # oneDNN copies its left one into rows
        return _by_onednn(right.T, left).T
    return _by_onednn(left, right.T)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Run a linear layer on oneDNN, with gradients.

    Return None where torch does as well, or should raise its own error.
    """
    if not (fit_a_linear_layer(x, weight, bias) and pays(x.numel() * len(weight))):
        return None
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        return _by_onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        product = multiply if is_ordinary(upstream) else torch.matmul
        return (
            product(upstream, weight) if of_x else None,
            product(upstream.T, x) if of_weight else None,
            upstream.sum(0) if of_bias else None,
        )


def is_ordinary(gradient: Tensor) -> bool:
    """Tell whether a gradient is a plain tensor: not differentiated again, and not batched for a Jacobian."""
    try:
        return not torch.is_grad_enabled() and type(gradient) is Tensor and bool(gradient.data_ptr())
    except RuntimeError:
        return False


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()  # with gaps, it would take a slow loop
    return torch.ops.mkldnn._linear_pointwise(x, weight, None if bias is None else bias.contiguous(), "none", [], "")


@cache
def _works() -> bool:
    """Tell whether oneDNN's linear operator gives right results.

    It is one of Inductor's private operators, which may change in any way.
    """
    x = torch.arange(15, dtype=torch.float32, device="cpu").view(3, 5)
    try:
        return all(torch.equal(_by_onednn(m, m, m[:, 0]), m @ m.T + m[:, 0]) for m in (x, x.T))
    except Exception:
        return False
