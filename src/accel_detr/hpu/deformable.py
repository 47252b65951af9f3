"""Bilinear sampling for bridges that differentiate `grid_sample` on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.reference.deformable import bilinear


def bilinear_with_gathered_gradient(level: Tensor, height: int, width: int, where: Tensor) -> Tensor:
    sample = _Bilinear.apply if gate.allows(FastPath.OPERATOR) else bilinear
    return sample(level, height, width, where)


class _Bilinear(torch.autograd.Function):
    """Bilinear sampling with the native forward and a backward of our own.

    The backward gathers the four corners again, so that none is kept in between.
    """

    @staticmethod
    def forward(ctx: Any, level: Tensor, height: int, width: int, where: Tensor) -> Tensor:
        ctx.size = height, width
        ctx.save_for_backward(level, where)
        return bilinear(level, height, width, where)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, Tensor]:
        (level, where), (height, width) = ctx.saved_tensors, ctx.size  # [N,D,h*w], [N,Q,P,2]
        maps, channels, _ = level.shape
        # Two rings of zeros take every corner that is off the map, so none needs a mask.
        rows, columns = height + 4, width + 4
        pixels = F.pad(level.unflatten(-1, (height, width)), (2, 2, 2, 2)).permute(0, 2, 3, 1).flatten(0, 2)
        x, y = (
            (where[..., axis] * side + 1.5).clamp(0, side + 2).flatten(1) for axis, side in enumerate((width, height))
        )
        right, down = (x - x.floor()).flatten(), (y - y.floor()).flatten()
        first_rows = torch.arange(maps, dtype=torch.int32, device=level.device)[:, None] * rows
        top_left = ((first_rows + y.int()) * columns + x.int()).flatten()

        upstream = upstream.permute(0, 2, 3, 1).reshape(len(top_left), channels)
        grad_pixels, dots = torch.zeros_like(pixels), []
        for row_step, row_share in ((0, 1 - down), (columns, down)):
            for column_step, column_share in ((0, 1 - right), (1, right)):
                corner = top_left + (row_step + column_step)
                dots.append((pixels.index_select(0, corner) * upstream).sum(-1))
                # Not index_add, which in lazy mode lets repeated indices overwrite each other.
                terms = upstream * (row_share * column_share)[:, None]
                grad_pixels = grad_pixels.scatter_add(0, corner.long()[:, None].expand_as(terms), terms)
        along_x = (1 - down) * (dots[1] - dots[0]) + down * (dots[3] - dots[2])
        along_y = (1 - right) * (dots[2] - dots[0]) + right * (dots[3] - dots[1])
        grad_level = (
            grad_pixels.view(maps, rows, columns, channels)[:, 2:-2, 2:-2].permute(0, 3, 1, 2).reshape(level.shape)
        )
        return grad_level, None, None, torch.stack([along_x * width, along_y * height], -1).view(where.shape)
