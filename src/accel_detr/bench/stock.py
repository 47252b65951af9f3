"""transformers' own operators and losses, as peers for benchmarks and tests."""

import sys
from types import FunctionType
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

from accel_detr.models.families import family_of
from accel_detr.reference.deformable import Shapes

#: Older ones (4.55 and 5.17, for two) match RT-DETR's final layer against the denoising queries too.
HAS_CURRENT_LOSSES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def stock_deformable_attention(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    return MultiScaleDeformableAttention()(value, None, shapes, None, locations, weights, 64)


def stock_loss(config: Any) -> Any:
    loss = LOSS_MAPPING.get(family_of(config).model_class, LOSS_MAPPING["ForObjectDetection"])
    return _with_ties_in_order(loss) if config.model_type == "deimv2" else loss


class _StableSort(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}), **{"stable": True} if func is torch.argsort else {})


def _with_ties_in_order(loss: Any) -> Any:
    """Return a copy of DEIMv2's loss function that sorts stably.

    The original leaves it to an unstable sort which of two equally frequent matches counts.
    """
    kind = sys.modules[loss.__module__].Deimv2Loss

    def union(*arguments: Any) -> Any:
        with _StableSort():
            return kind._get_dense_o2o_indices(*arguments)

    stable = type(kind.__name__, (kind,), {"_get_dense_o2o_indices": union})
    return FunctionType(loss.__code__, loss.__globals__ | {kind.__name__: stable}, None, loss.__defaults__)
