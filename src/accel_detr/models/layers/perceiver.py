"""Perceiver's learned positions, at image sizes other than the trained one."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.common.autocast import widen
from accel_detr.engine.overrides import Override
from accel_detr.errors import InputError


class PerceiverPositions(Override):
    """Resizes a learned square grid to the image. 4.55 resizes it to its own size, which does nothing."""

    summary = "position grids that resize to the image"

    def interpolate_pos_encoding(self, position_embeddings: Tensor, height: int, width: int) -> Tensor:
        count, channels = (int(size) for size in position_embeddings.shape)
        side = round(math.sqrt(count))
        if side * side != count:
            raise InputError(f"Cannot resize {count} learned positions, because they do not form a square grid.")
        if not torch.jit.is_tracing() and height == side and width == side:  # a trace must work at other sizes too
            return position_embeddings
        grid = widen(position_embeddings).reshape(1, side, side, channels).permute(0, 3, 1, 2)
        resized = F.interpolate(grid, size=(height, width), mode="bicubic", align_corners=False)
        return resized.flatten(2)[0].t().to(position_embeddings.dtype)


class PerceiverPreprocessor(Override):
    """Combines pixels with their learned positions without NumPy.

    Stock counts pixels with NumPy, which breaks a compiled graph and fixes a trace's image size.
    """

    position_encoding_type: str
    concat_or_add_pos: str
    position_embeddings: nn.Module
    positions_projection: nn.Module

    def _build_network_inputs(
        self, inputs: Tensor, network_input_is_1d: bool = True, interpolate_pos_encoding: bool = False
    ) -> tuple[Tensor, Tensor]:
        if self.position_encoding_type != "trainable" or not network_input_is_1d:
            return super()._build_network_inputs(inputs, network_input_is_1d, interpolate_pos_encoding)  # type: ignore[misc]
        pixels = inputs.flatten(1, -2)
        grid = self.position_embeddings(inputs.shape[0], interpolate_pos_encoding, inputs.shape[1:3])
        positions = self.positions_projection(grid)
        joined = torch.cat([pixels, positions], -1) if self.concat_or_add_pos == "concat" else pixels + positions
        return joined, pixels
