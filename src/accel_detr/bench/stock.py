"""transformers' own operators and losses, as peers for benchmarks and tests."""

from typing import Any

import transformers
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

from accel_detr.models.families import FAMILIES
from accel_detr.reference.deformable import Shapes

#: Older ones (4.55 and 5.17, for two) match RT-DETR's final layer against the denoising queries too.
HAS_CURRENT_LOSSES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def stock_deformable_attention(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    return MultiScaleDeformableAttention()(value, None, shapes, None, locations, weights, 64)


def stock_loss(config: Any) -> Any:
    return LOSS_MAPPING.get(FAMILIES[config.model_type].model_class, LOSS_MAPPING["ForObjectDetection"])
