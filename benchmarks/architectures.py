"""The published sizes of the real-time detectors, with random weights and COCO's 80 classes."""

import copy
from typing import Any, NamedTuple


class Architecture(NamedTuple):
    family: str
    #: Height and width.
    size: tuple[int, int]
    settings: dict[str, Any]


def _small_hgnet(*out_indices: int) -> dict[str, Any]:
    return {
        "model_type": "hgnet_v2",
        "hidden_sizes": [128, 256, 512, 1024],
        "stem_channels": [3, 16, 16],
        "stage_in_channels": [16, 64, 256, 512],
        "stage_mid_channels": [16, 32, 64, 128],
        "stage_out_channels": [64, 256, 512, 1024],
        "stage_num_blocks": [1, 1, 2, 1],
        "stage_numb_of_layers": [3, 3, 3, 3],
        "use_learnable_affine_block": True,
        "out_indices": list(out_indices),
    }


def _rf_detr(side: int, decoder_layers: int) -> Architecture:
    backbone = {
        "model_type": "rf_detr_dinov2",
        "hidden_size": 384,
        "num_attention_heads": 6,
        "patch_size": 16,
        "image_size": side,
        "num_windows": 2,
        "out_indices": [3, 6, 9, 12],
    }
    settings = {"backbone_config": backbone, "decoder_n_points": 2, "decoder_layers": decoder_layers}
    return Architecture("rf_detr", (side, side), settings)


_D_FINE_N = {
    "backbone_config": _small_hgnet(3, 4),
    "d_model": 128,
    "encoder_hidden_dim": 128,
    "encoder_in_channels": [512, 1024],
    "encoder_ffn_dim": 512,
    "encode_proj_layers": [1],
    "feat_strides": [16, 32],
    "num_feature_levels": 2,
    "decoder_in_channels": [128, 128],
    "decoder_ffn_dim": 512,
    "decoder_layers": 3,
    "decoder_n_points": [6, 6],
    "hidden_expansion": 0.34,
    "depth_mult": 0.5,
}
_D_FINE_S = {
    "backbone_config": _small_hgnet(2, 3, 4),
    "encoder_in_channels": [256, 512, 1024],
    "decoder_layers": 3,
    "decoder_n_points": [3, 6, 3],
    "hidden_expansion": 0.5,
    "depth_mult": 0.34,
}
_RT_DETR_V2_R18 = {
    "backbone_config": {
        "model_type": "rt_detr_resnet",
        "layer_type": "basic",
        "depths": [2, 2, 2, 2],
        "hidden_sizes": [64, 128, 256, 512],
        "out_indices": [2, 3, 4],
    },
    "encoder_in_channels": [128, 256, 512],
    "hidden_expansion": 0.5,
    "decoder_layers": 3,
}
_DEIMV2_S = {
    "backbone_config": {
        "model_type": "dinov3_vit",
        "hidden_size": 192,
        "intermediate_size": 768,
        "num_attention_heads": 3,
        "num_hidden_layers": 12,
        "out_indices": [4, 8, 12],
    },
    "d_model": 192,
    "encoder_hidden_dim": 192,
    "encoder_in_channels": [192, 192, 192],
    "encoder_ffn_dim": 512,
    "decoder_in_channels": [192, 192, 192],
    "decoder_ffn_dim": 512,
    "decoder_layers": 4,
    "decoder_n_points": [3, 6, 3],
    "hidden_expansion": 0.34,
    "depth_mult": 0.67,
}

ARCHITECTURES = {
    "d-fine-n": Architecture("d_fine", (640, 640), _D_FINE_N),
    "d-fine-s": Architecture("d_fine", (640, 640), _D_FINE_S),
    "d-fine-l": Architecture("d_fine", (640, 640), {"decoder_n_points": [3, 6, 3]}),
    "rt-detr-v2-r18": Architecture("rt_detr_v2", (640, 640), _RT_DETR_V2_R18),
    "rf-detr-n": _rf_detr(384, decoder_layers=2),
    "rf-detr-m": _rf_detr(576, decoder_layers=4),
    "deimv2-s": Architecture("deimv2", (640, 640), _DEIMV2_S),
    "grounding-dino-tiny": Architecture("grounding-dino", (800, 1066), {}),
}


def usual_size(name: str) -> tuple[int, int]:
    if name in ARCHITECTURES:
        return ARCHITECTURES[name].size
    return (640, 640) if name in ("rt_detr", "rt_detr_v2", "d_fine") else (800, 1066)


def random_model(name: str) -> Any:
    """Return a model of one of `ARCHITECTURES`, or of a family's default size."""
    from accel_detr.bench import synthetic  # here, so that other runtimes' processes are free of transformers

    if name not in ARCHITECTURES:
        return synthetic.random_model(synthetic.family_config(name))
    family, _, settings = ARCHITECTURES[name]
    return synthetic.random_model(synthetic.family_config(family, num_labels=80, **copy.deepcopy(settings)))
