"""Binds the CPU's fast paths to the backend interface."""

import os
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.backend import Backend, FusedConv
from accel_detr.common import library
from accel_detr.cpu import convolution, deformable, layers, native, onednn
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.errors import Notice
from accel_detr.reference.convolution import Activation, FoldedConv
from accel_detr.reference.deformable import Shapes
from accel_detr.reference.hardware import cpu_flags

_CPU = torch.device("cpu")


@torch.compiler.assume_constant_result
def _has_kernel() -> bool:
    return native.problem() is None


def _is_plain(tensor: Tensor) -> bool:
    usual = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return usual and tensor.is_cpu and tensor.dtype == torch.float32


def _wants_dense_kernels() -> bool:
    chosen = os.environ.get("ACCEL_DETR_DENSE_KERNELS", "")
    if chosen in ("0", "1"):
        return chosen == "1"
    if chosen:
        warnings.warn(f"ACCEL_DETR_DENSE_KERNELS={chosen} is ignored. Set it to 0 or 1.", Notice, stacklevel=2)
    return {"avx2", "fma"} <= cpu_flags()  # elsewhere torch may have what we lack, such as Apple's matrix units


class CpuBackend(Backend):
    name = "cpu"
    priority = 10
    device_type = "cpu"
    has_kernels = True

    def __init__(self) -> None:
        self._dense_kernels = _wants_dense_kernels()

    def __reduce__(self) -> tuple[type["CpuBackend"], tuple[()]]:
        return type(self), ()  # a pickled model may be opened on another CPU

    def limitations(self) -> list[str]:
        problem = onednn.onednn_problem(torch.float32)
        if problem is None:
            return []
        which = "grouped convolutions" if self._dense_kernels else "convolutions"
        return [f"{which} are folded but not packed: {problem}; an official x86-64 torch wheel has oneDNN"]

    def build_kernels(self, device: torch.device, every: bool = False) -> str | None:
        return native.problem()

    def deformable_attention(
        self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
    ) -> Tensor:
        fits = value.is_cpu and value.dtype in deformable.VALUE_TYPES and value.shape[1] <= deformable.MAX_PIXELS
        if fits and gate.allows(FastPath.OPERATOR) and _has_kernel():
            return library.deformable_attention(value, shapes, locations, weights, points, discrete)
        return super().deformable_attention(value, shapes, locations, weights, points, discrete)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        takes = not dropout and self._takes(query, key, value, mask)
        if takes and (output := layers.attention(query, key, value, mask, scale)) is not None:
            return output
        width = value.shape[-1]
        if width >= query.shape[-1]:
            return super().attention(query, key, value, mask, scale, dropout)
        # torch's fused CPU kernel needs one head size, and Conditional DETR's values are half as wide as its keys.
        value = F.pad(value, (0, query.shape[-1] - width))
        return super().attention(query, key, value, mask, scale, dropout)[..., :width]

    def fuse_conv(self, conv: FoldedConv) -> FusedConv:
        if self.has_dense_kernels() and convolution.fits(conv) and _has_kernel():
            return convolution.NativeConv(conv)
        return onednn.fuse(conv)

    def has_dense_kernels(self) -> bool:
        return self._dense_kernels

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None = None) -> Tensor:
        y = layers.linear(x, weight, bias, activation) if self._takes(x, weight, bias) else None
        return super().linear(x, weight, bias, activation) if y is None else y

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        y = layers.add_layer_norm(x, residual, gain, shift, eps) if self._takes(x, residual, gain, shift) else None
        return super().add_layer_norm(x, residual, gain, shift, eps) if y is None else y

    def max_pool(self, x: Tensor, side: int, stride: int, padding: int) -> Tensor:
        y = layers.max_pool(x, side, stride, padding) if self._takes(x) else None
        return super().max_pool(x, side, stride, padding) if y is None else y

    def _takes(self, *tensors: Tensor | None) -> bool:
        """The dense kernels serve eager inference on plain fp32 tensors."""
        if not gate.allows(FastPath.KERNEL, float32_on=_CPU):
            return False
        plain = all(tensor is None or _is_plain(tensor) for tensor in tensors)
        return plain and self.has_dense_kernels() and _has_kernel()
