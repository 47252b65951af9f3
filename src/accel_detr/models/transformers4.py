"""The overrides that only transformers 4.55 needs."""

from accel_detr.models.attention import DabAttention


class ConditionalAttention(DabAttention):
    _heads_attribute = "num_heads"
    _output_attribute = "out_proj"
