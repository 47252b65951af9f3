"""Binds the CPU's fast paths to the backend interface."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr import library
from accel_detr.backend import Backend, FusedConv
from accel_detr.cpu import convolution, deformable, native
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.deformable import Shapes


@torch.compiler.assume_constant_result
def _has_kernel() -> bool:
    return native.problem() is None


class CpuBackend(Backend):
    name = "cpu"
    priority = 10
    device_type = "cpu"
    has_kernels = True

    def limitations(self) -> list[str]:
        problem = convolution.onednn_problem(torch.float32)
        if problem is None:
            return []
        return [f"convolutions are folded but not packed: {problem}; an official x86-64 torch wheel has oneDNN"]

    def build_kernels(self, device: torch.device, every: bool = False) -> str | None:
        return native.problem()

    def deformable_attention(
        self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
    ) -> Tensor:
        fits = value.is_cpu and value.dtype in deformable.VALUE_TYPES and value.shape[1] <= deformable.MAX_PIXELS
        if fits and not library.needs_plain_pytorch() and _has_kernel():
            return library.deformable_attention(value, shapes, locations, weights, points, discrete)
        return super().deformable_attention(value, shapes, locations, weights, points, discrete)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        width = value.shape[-1]
        if width >= query.shape[-1]:
            return super().attention(query, key, value, mask, scale, dropout)
        # torch's fused CPU kernel needs one head size, and Conditional DETR's values are half as wide as its keys.
        value = F.pad(value, (0, query.shape[-1] - width))
        return super().attention(query, key, value, mask, scale, dropout)[..., :width]

    def fuse_conv(self, conv: FoldedConv) -> FusedConv:
        return convolution.fuse(conv)
