"""Which linear layers stay in float, whatever the precision of their model."""

import re

from torch import nn

from accel_detr.common.precision import Precision
from accel_detr.engine.kernel_layers import Float32Linear, FloatLinear, Linear
from accel_detr.engine.mixed_precision import Float32Head
from accel_detr.models.families import Family

#: The layers of a decoder that are large enough to gain: the projections of every pixel, and the feed-forward blocks.
_LARGE = re.compile(r"(encoder|cross)_attn\.(k|v|value)_proj|layers\.\d+\.(mlp\.|fc[12])")


def float_layers(detector: nn.Module, family: Family, precision: Precision) -> dict[nn.Module, type[Linear]]:
    """Return the override for each linear layer that does not follow the model's precision.

    Heads stay in fp32. In int8, sampling offsets, and a decoder's attention for its few queries, may take any
    float type.
    """
    in_float: set[nn.Module] = set()
    in_float32: set[nn.Module] = set()
    for path, module in detector.named_modules():
        if isinstance(module, Float32Head):
            in_float32.update(module.modules())
        elif precision is not Precision.INT8:
            continue
        elif path.endswith(family.float32_in_int8):
            in_float32.update(module.modules())
        elif path.endswith("sampling_offsets"):
            in_float.update(module.modules())
        elif type(module).__name__ == f"{family.prefix}Decoder":
            in_float.update(part for name, part in module.named_modules() if not _LARGE.search(name))
    return {**dict.fromkeys(in_float, FloatLinear), **dict.fromkeys(in_float32, Float32Linear)}
