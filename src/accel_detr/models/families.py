"""The table of supported families."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import transformers

from accel_detr.engine.overrides import Override
from accel_detr.losses.criterion import Criterion
from accel_detr.losses.d_fine import DFineCriterion
from accel_detr.losses.deimv2 import Deimv2Criterion
from accel_detr.losses.detr import CrossEntropyCriterion, FocalCriterion
from accel_detr.losses.proposing import GroupedCriterion, PhraseCriterion
from accel_detr.losses.rt_detr import VarifocalCriterion
from accel_detr.models.compat import transformers4
from accel_detr.models.forwards.deformable_detr import DeformableDetrForward, LastLayerHeads
from accel_detr.models.forwards.detr import DetrForward
from accel_detr.models.forwards.grounding_dino import GroundingDinoForward, PhraseLoss
from accel_detr.models.forwards.lw_detr import LwDetrForward
from accel_detr.models.forwards.mask2former import PixelDecoderForward
from accel_detr.models.forwards.omdet_turbo import OmDetDecoder
from accel_detr.models.forwards.rt_detr import Deimv2Forward, RTDetrForward
from accel_detr.models.layers import attention, backbone, deformable, perceiver, positions, vit
from accel_detr.models.layers.encoder_layer import EncoderLayer, GroundingDinoLayer, TableEncoderLayer

Overrides = dict[str, type[Override]]
GUARANTEES = {
    "no_reads": "no host reads or data-dependent shapes",
    "no_uploads": "no uploads of host constants",
    "one_graph": "compiles without a graph break",
}
_V4 = transformers.__version__.startswith("4.")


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
    #: The loss of `model_class`. None keeps transformers' own.
    criterion: type[Criterion] | None = None
    task: str = "ForObjectDetection"
    #: Height and width for benchmarks.
    usual_size: tuple[int, int] = (800, 1066)
    #: Which of `GUARANTEES` do not hold. The tests measure each of them for every family.
    lacks: tuple[str, ...] = ()
    #: Whether the model ignores padding, given a mask.
    takes_mask: bool = False
    #: How boxes are chosen: each query's best class, the best pairs of query and class, or by text prompts.
    scoring: Literal["softmax", "top 100", "top queries", "phrases", "phrases with NMS"] = "top queries"
    #: Whether `config.auxiliary_loss` makes the decoder normalise the states between its layers.
    auxiliary_flag_changes_forward: bool = False

    @property
    def guarantees(self) -> dict[str, bool]:
        return {text: name not in self.lacks for name, text in GUARANTEES.items()}

    @property
    def deformable(self) -> bool:
        return any(issubclass(override, deformable.DeformableAttention) for override in self.overrides.values())

    @property
    def model_class(self) -> str:
        return self.prefix + self.task


_DETR_LINE: Overrides = {
    "ConvEncoder": backbone.KeepsNaN,
    "Encoder": attention.KeyPaddingMasks,
    "Decoder": attention.KeyPaddingMasks,
    "SelfAttention": attention.InterfaceAttention,
    "CrossAttention": attention.InterfaceAttention,
    "Attention": attention.DetrAttention,
    "DetrAttention": attention.DetrAttention,
    "ConvModel": positions.LastStagePositions,
    "SinePositionEmbedding": positions.SinePositions,
}
_ENCODER_LAYER: Overrides = {"EncoderLayer": EncoderLayer}
_DETR_HEADS = ("class_labels_classifier", "bbox_predictor")

_DEFORMABLE: Overrides = {"MultiscaleDeformableAttention": deformable.DeformableAttention}
_RT_DETR_LINE: Overrides = {
    **_ENCODER_LAYER,
    "Model": RTDetrForward,
    "ConvEncoder": backbone.KeepsNaN,
    "SinePositionEmbedding": positions.UncachedGridPositions,
    "SelfAttention": attention.InterfaceAttention,
    "MultiheadAttention": transformers4.RTDetrSelfAttention,
    **({"HybridEncoder": transformers4.HybridEncoderPositions} if _V4 else {}),
}
_RT_DETR_HEADS = ("class_embed", "bbox_embed", "enc_score_head", "enc_bbox_head", "query_pos_head")
_D_FINE_HEADS = (*_RT_DETR_HEADS, "pre_bbox_head", "integral", "lqe_layers")
_GROUNDING_DINO: Overrides = {
    **_DEFORMABLE,
    "Model": GroundingDinoForward,
    "ForObjectDetection": PhraseLoss,
    "DeformableLayer": GroundingDinoLayer,
    "SinePositionEmbedding": positions.SinePositions,
    "EncoderLayer": positions.TextPositions,
    **({"SwinLayer": transformers4.SwinWindowMask} if _V4 else {}),
}
_GROUNDING_DINO_HEADS = (
    "class_embed",
    "bbox_embed",
    "encoder_output_class_embed",
    "encoder_output_bbox_embed",
    "reference_points_head",
)
_LW_DETR_LINE: Overrides = {
    **_DEFORMABLE,
    "Model": LwDetrForward,
    "LayerNorm": vit.ChannelNorm,
    "Attention": attention.InterfaceAttention,
}
_LW_DETR_HEADS = ("class_embed", "bbox_embed", "enc_out_class_embed", "enc_out_bbox_embed", "ref_point_head")

#: Keyed by `config.model_type`.
FAMILIES = {
    "detr": Family(
        "DETR",
        "Detr",
        _DETR_LINE | _ENCODER_LAYER | {"Model": DetrForward},
        _DETR_HEADS,
        CrossEntropyCriterion,
        takes_mask=True,
        scoring="softmax",
        auxiliary_flag_changes_forward=True,
    ),
    "table-transformer": Family(
        "Table Transformer",
        "TableTransformer",
        _DETR_LINE | {"EncoderLayer": TableEncoderLayer},
        _DETR_HEADS,
        CrossEntropyCriterion,
        takes_mask=True,
        scoring="softmax",
        auxiliary_flag_changes_forward=True,
    ),
    "conditional_detr": Family(
        "Conditional DETR",
        "ConditionalDetr",
        _DETR_LINE
        | {
            **_ENCODER_LAYER,
            "DecoderSelfAttention": attention.InterfaceAttention,
            "DecoderCrossAttention": attention.InterfaceAttention,
            "Attention": transformers4.ConditionalAttention,
        },
        (*_DETR_HEADS, "ref_point_head"),
        FocalCriterion,
        takes_mask=True,
        scoring="top 100",
        auxiliary_flag_changes_forward=True,
    ),
    "dab-detr": Family(
        "DAB-DETR",
        "DabDetr",
        _DETR_LINE
        | {"Attention": attention.DabAttention, "DecoderLayerSelfAttention": attention.DabSelfAttentionBlock},
        ("class_embed", "bbox_predictor", "bbox_embed", "ref_anchor_head"),
        FocalCriterion,
        takes_mask=True,
        scoring="top 100",
    ),
    "deformable_detr": Family(
        "Deformable DETR",
        "DeformableDetr",
        {
            **_DEFORMABLE,
            **_ENCODER_LAYER,
            "Model": DeformableDetrForward,
            "ForObjectDetection": LastLayerHeads,
            "Encoder": positions.FreeReferencePoints,
            "ConvEncoder": backbone.KeepsNaN,
            "SelfAttention": attention.InterfaceAttention,
            "MultiheadAttention": transformers4.DeformableSelfAttention,
            "SinePositionEmbedding": positions.SinePositions,
        },
        ("class_embed", "bbox_embed", "reference_points"),
        FocalCriterion,
        takes_mask=True,
        scoring="top 100",
    ),
    "rt_detr": Family(
        "RT-DETR", "RTDetr", _RT_DETR_LINE | _DEFORMABLE, _RT_DETR_HEADS, VarifocalCriterion, usual_size=(640, 640)
    ),
    "rt_detr_v2": Family(
        "RT-DETRv2",
        "RTDetrV2",
        _RT_DETR_LINE | {"MultiscaleDeformableAttention": deformable.RTDetrV2Attention},
        _RT_DETR_HEADS,
        VarifocalCriterion,
        usual_size=(640, 640),
    ),
    "d_fine": Family(
        "D-FINE",
        "DFine",
        _RT_DETR_LINE | {"MultiscaleDeformableAttention": deformable.DFineAttention},
        _D_FINE_HEADS,
        DFineCriterion,
        usual_size=(640, 640),
    ),
    "deimv2": Family(
        "DEIMv2",
        "Deimv2",
        {
            **_ENCODER_LAYER,
            "Model": Deimv2Forward,
            **dict.fromkeys(["DINOv3ViTRopePositionEmbedding", "DINOv3ViTRotaryEmbedding"], vit.RotaryPositions),
            "SinePositionEmbedding": positions.UncachedGridPositions,
            "ConvEncoder": backbone.KeepsNaN,
            "SelfAttention": attention.InterfaceAttention,
            "MultiscaleDeformableAttention": deformable.DFineAttention,
        },
        _D_FINE_HEADS,
        Deimv2Criterion,
        usual_size=(640, 640),
    ),
    "grounding-dino": Family(
        "Grounding DINO",
        "GroundingDino",
        _GROUNDING_DINO,
        _GROUNDING_DINO_HEADS,
        PhraseCriterion,
        takes_mask=True,
        scoring="phrases",
    ),
    "mm-grounding-dino": Family(
        "MM Grounding DINO",
        "MMGroundingDino",
        _GROUNDING_DINO,
        _GROUNDING_DINO_HEADS,
        PhraseCriterion,
        takes_mask=True,
        scoring="phrases",
    ),
    "lw_detr": Family(
        "LW-DETR",
        "LwDetr",
        _LW_DETR_LINE
        | {
            "ViTAttention": attention.InterfaceAttention,
            "ViTLayer": vit.LwViTLayer,
            "ViTEmbeddings": vit.ResizedPositions,
        },
        _LW_DETR_HEADS,
        GroupedCriterion,
        usual_size=(640, 640),
        scoring="top 100",
    ),
    "rf_detr": Family(
        "RF-DETR",
        "RfDetr",
        _LW_DETR_LINE
        | dict.fromkeys(["Dinov2Attention", "Dinov2SelfAttention"], attention.InterfaceAttention)
        | {"Dinov2Layer": vit.Dinov2Layer, "Dinov2Embeddings": vit.ResizedPositions},
        _LW_DETR_HEADS,
        GroupedCriterion,
        usual_size=(560, 560),
    ),
    "omdet-turbo": Family(
        "OmDet-Turbo",
        "OmDetTurbo",
        _DEFORMABLE | {"Decoder": OmDetDecoder},
        ("encoder_bbox_head", "decoder_bbox_head", "query_position_head"),
        lacks=("no_reads", "no_uploads", "one_graph"),
        scoring="phrases with NMS",
        usual_size=(640, 640),
    ),
    "mask2former": Family(
        "Mask2Former",
        "Mask2Former",
        {
            "PixelDecoderEncoderMultiscaleDeformableAttention": deformable.Mask2FormerAttention,
            "PixelDecoder": PixelDecoderForward,
            **({"SwinLayer": transformers4.SwinWindowMask} if _V4 else {}),
            "SinePositionEmbedding": positions.SinePositions,
        },
        task="ForUniversalSegmentation",
        usual_size=(384, 384),
    ),
    "perceiver": Family(
        "Perceiver",
        "Perceiver",
        {
            "TrainablePositionEncoding": perceiver.PerceiverPositions,
            "ImagePreprocessor": perceiver.PerceiverPreprocessor,
        },
        task="ForImageClassificationLearned",
        lacks=() if _V4 else ("no_reads",),
        usual_size=(224, 224),
    ),
}


def installed_families() -> dict[str, Family]:
    """Return the families that the installed transformers has."""
    return {model_type: family for model_type, family in FAMILIES.items() if model_type in transformers.CONFIG_MAPPING}
