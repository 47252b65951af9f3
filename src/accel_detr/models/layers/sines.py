"""Sine position embeddings in few steps: all levels and coordinates at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.autocast import without_autocast
from accel_detr.engine.shape_cache import constant
from accel_detr.reference.deformable import Shapes


def sines(owner: Any, angles: Tensor, channels: int, temperature: float) -> Tensor:
    """Embed each angle as its sine and cosine at ever longer wavelengths: [...,N] -> [...,N*channels]."""

    def wavelengths() -> Tensor:
        return temperature ** (torch.arange(channels // 2, dtype=angles.dtype, device=angles.device) * 2 / channels)

    phases = angles[..., None] / constant(
        owner, ("waves", channels, temperature, angles.dtype), angles.device, wavelengths
    )
    return torch.stack([phases.sin(), phases.cos()], -1).flatten(-3)


class Grid(NamedTuple):
    """The position embeddings and padding of all levels' pixels. Without padding, the batch is 1."""

    positions: Tensor  # [B,S,C]
    visible: Tensor  # [B,S]
    extents: Tensor  # [B,L,2]: each level's width and height without padding


def grid_sines(rows: int, columns: int, channels: int, temperature: float, device: torch.device) -> Tensor:
    """Return a grid's embeddings [1,rows*columns,channels]: the sines and cosines of the row, then of the column."""
    rates = temperature ** -(torch.arange(channels // 4, device=device) / (channels // 4))
    row, column = (torch.arange(side, device=device)[:, None] * rates for side in (rows, columns))
    row, column = torch.broadcast_tensors(row[:, None], column[None])
    return torch.cat([row.sin(), row.cos(), column.sin(), column.cos()], -1).flatten(0, 1)[None]


def grid_of(
    embedding: Any, pixel_mask: Tensor | None, shapes: Shapes, shift: float, device: torch.device, dtype: torch.dtype
) -> Grid:
    """Return the sine position embeddings and the padding for levels of these shapes.

    Pixels are counted along each column and row, less `shift`, as a share of the pixels that are not padding.
    """
    channels = getattr(embedding, "num_position_features", None) or embedding.embedding_dim

    def make(mask: Tensor) -> Grid:
        levels = [F.interpolate(mask, size=shape)[0] for shape in shapes]
        counts = [torch.stack([level.cumsum(1), level.cumsum(2)], -1) for level in levels]  # [B,h,w,2] as (y, x)
        totals = [torch.stack(torch.broadcast_tensors(c[:, -1:, :, 0], c[:, :, -1:, 1]), -1) for c in counts]
        count, total, visible = (
            _joined([level.flatten(1, 2) for level in parts]) for parts in (counts, totals, levels)
        )
        angles = (count - shift if shift else count) / (total + 1e-6) * embedding.scale
        extents = _joined([level[:, :1, 0] for level in totals]).flip(-1)
        return Grid(sines(embedding, angles, channels, embedding.temperature), visible.bool(), extents)

    with without_autocast(device):
        if pixel_mask is not None:
            return make(pixel_mask[None].bool().to(dtype))
        key = ("sines", *shapes, shift, channels, embedding.temperature, embedding.scale, dtype)
        return Grid(
            *constant(embedding, key, device, lambda: [*make(torch.ones(1, 1, 1, 1, dtype=dtype, device=device))])
        )


def _joined(levels: list[Tensor]) -> Tensor:
    return levels[0] if len(levels) == 1 else torch.cat(levels, 1)
