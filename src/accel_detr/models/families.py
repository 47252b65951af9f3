"""The table of supported families."""

from collections.abc import Mapping
from dataclasses import dataclass

import transformers

from accel_detr.models import attention, positions, transformers4
from accel_detr.models.override import Override


@dataclass(frozen=True)
class Family:
    title: str
    #: What the family's class names start with.
    prefix: str
    #: Class name, less the prefix -> its override. Module paths differ between versions, so they are never used;
    #: a class that the installed version lacks is simply not found.
    overrides: Mapping[str, type[Override]]
    #: Attribute names of the layers that make or read coordinates and scores.
    float32_heads: tuple[str, ...] = ()
    task: str = "ForObjectDetection"

    @property
    def model_class(self) -> str:
        return self.prefix + self.task


_DETR_LINE: dict[str, type[Override]] = {
    "Encoder": attention.KeyPaddingMasks,
    "Decoder": attention.KeyPaddingMasks,
    "SelfAttention": attention.InterfaceAttention,
    "CrossAttention": attention.InterfaceAttention,
    "Attention": attention.DetrAttention,
    "DetrAttention": attention.DetrAttention,
    "ConvModel": positions.LastStagePositions,
    "SinePositionEmbedding": positions.SinePositions,
}
_DETR_HEADS = ("class_labels_classifier", "bbox_predictor")

#: Keyed by `config.model_type`.
FAMILIES = {
    "detr": Family("DETR", "Detr", _DETR_LINE, _DETR_HEADS),
    "table-transformer": Family("Table Transformer", "TableTransformer", _DETR_LINE, _DETR_HEADS),
    "conditional_detr": Family(
        "Conditional DETR",
        "ConditionalDetr",
        _DETR_LINE
        | {
            "DecoderSelfAttention": attention.InterfaceAttention,
            "DecoderCrossAttention": attention.InterfaceAttention,
            "Attention": transformers4.ConditionalAttention,
        },
        (*_DETR_HEADS, "ref_point_head"),
    ),
    "dab-detr": Family(
        "DAB-DETR",
        "DabDetr",
        _DETR_LINE
        | {"Attention": attention.DabAttention, "DecoderLayerSelfAttention": attention.DabSelfAttentionBlock},
        ("class_embed", "bbox_predictor", "bbox_embed", "ref_anchor_head"),
    ),
}


def installed_families() -> dict[str, Family]:
    """The families that the installed transformers has."""
    return {model_type: family for model_type, family in FAMILIES.items() if model_type in transformers.CONFIG_MAPPING}
