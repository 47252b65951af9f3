"""transformers' own operators, as peers for benchmarks and tests."""

from torch import Tensor
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

from accel_detr.reference.deformable import Shapes


def stock_deformable_attention(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    return MultiScaleDeformableAttention()(value, None, shapes, None, locations, weights, 64)
