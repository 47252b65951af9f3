"""Binds the CPU's fast paths to the backend interface."""

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.backend import Backend, FusedConv
from accel_detr.cpu import convolution
from accel_detr.reference.convolution import FoldedConv


class CpuBackend(Backend):
    name = "cpu"
    priority = 10
    device_type = "cpu"

    def limitations(self) -> list[str]:
        problem = convolution.onednn_problem(torch.float32)
        if problem is None:
            return []
        return [f"convolutions are folded but not packed: {problem}; an official x86-64 torch wheel has oneDNN"]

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
