"""Small models of every family, with random weights."""

import copy
import functools

import pytest
import torch
import transformers

import accel_detr
from accel_detr.models.synthetic import family_config, random_inputs, random_model

V5 = int(transformers.__version__.split(".")[0]) >= 5
CLASSES = 5


def timm_backbone(name="test_resnet", stages=(1, 2, 3, 4), **options):
    if V5:
        return {"backbone_config": transformers.TimmBackboneConfig(backbone=name, out_indices=list(stages), **options)}
    return {"backbone": name, "backbone_kwargs": {"out_indices": list(stages), **options}}


def native_backbone(model_type, **settings):
    legacy = {} if V5 else {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    return {"backbone_config": transformers.AutoConfig.for_model(model_type, **settings), **legacy}


def resnet(stages=(1, 2, 3, 4), **settings):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 24, 32, 48], "depths": [2, 1, 2, 1]}
    return native_backbone("resnet", out_indices=list(stages), **sizes, **settings)


def transformer(**settings):
    return {
        "d_model": 32,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
        "num_queries": 12,
        "num_labels": CLASSES,
        "dropout": 0.0,
        "auxiliary_loss": True,
        **settings,
    }


def dab(**settings):
    settings = transformer(hidden_size=32, **settings)
    del settings["d_model"]
    return settings


#: Name -> (model type, a function that gives its settings, and the class if it is not the detector).
CASES = {
    "detr": ("detr", lambda: transformer(**timm_backbone())),
    "detr-native": ("detr", lambda: transformer(**resnet(), position_embedding_type="learned")),
    "detr-segmentation": (
        "detr",
        lambda: transformer(**resnet(), d_model=128, encoder_attention_heads=8, num_queries=5),
        "DetrForSegmentation",
    ),
    "table-transformer": ("table-transformer", lambda: transformer(**timm_backbone("resnet10t"))),
    "table-transformer-native": ("table-transformer", lambda: transformer(**resnet(layer_type="basic"))),
    "conditional": ("conditional_detr", lambda: transformer(**timm_backbone())),
    "conditional-native": ("conditional_detr", lambda: transformer(**resnet())),
    "dab": ("dab-detr", lambda: dab(**resnet())),
    "dab-timm": ("dab-detr", lambda: dab(**timm_backbone(), num_patterns=2)),
}


def cases(*names):
    """Parametrises a test over the named cases, or all of them."""

    def case(name):
        missing = CASES[name][0] not in transformers.CONFIG_MAPPING
        return pytest.param(name, marks=pytest.mark.skipif(missing, reason="not in this version of transformers"))

    return pytest.mark.parametrize("case", [case(name) for name in names or CASES])


@functools.cache
def _built(case, seed):
    model_type, settings, *model_class = CASES[case]
    return random_model(family_config(model_type, **settings()), *model_class, seed=seed)


def stock_model(case="detr", seed=0):
    return copy.deepcopy(_built(case, seed))


def model_pair(case="detr", backend="cpu", **options):
    return stock_model(case), accel_detr.optimize(stock_model(case), backend, **options)


def padded_batch(model, height=96, width=128):
    """Two images; the second is smaller and padded."""
    inputs = random_inputs(model.config, 2, height, width)
    if "pixel_mask" in inputs:
        inputs["pixel_mask"][1, height * 2 // 3 :] = 0
        inputs["pixel_mask"][1, :, width // 2 + 3 :] = 0
        inputs["pixel_values"] *= inputs["pixel_mask"][:, None]
    return inputs


def random_labels(counts=(3, 1), seed=0, size=(96, 128)):
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "class_labels": torch.randint(2, (count,), generator=generator),
            "boxes": torch.rand(count, 4, generator=generator) * 0.3 + torch.tensor([0.3, 0.3, 0.1, 0.1]),
            "masks": (torch.rand(count, *size, generator=generator) > 0.5).float(),
        }
        for count in counts
    ]
