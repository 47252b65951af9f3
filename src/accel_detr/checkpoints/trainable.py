"""Sets a model's modules up for fine-tuning. Its config, and so what is saved, stays as it is."""

import re
from typing import Any

from torch import nn

from accel_detr.models.families import FAMILIES

# A ResNet's stem and first stage, as timm and as transformers name them. The DETR line has never trained these.
_FIRST_LAYERS = re.compile(
    r"backbone\.(conv_encoder\.)?model\.(_backbone\.)?(conv1|layer1|embedder|encoder\.stages\.0)\."
)
# D-FINE's constants, which place the bins of a box's edges.
_CONSTANTS = ("decoder.up", "decoder.reg_scale")


def choose_parameters(model: Any) -> None:
    """Make every parameter trainable, except D-FINE's constants and the first ResNet layers of the DETR line.

    Left to itself, transformers 5 trains every parameter, and 4.55 freezes the whole of a native ResNet.
    """
    is_detr_line = FAMILIES[model.config.model_type].takes_mask
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (name.endswith(_CONSTANTS) or (is_detr_line and _FIRST_LAYERS.search(name))))


def switch_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, rate in list(vars(module).items()):
            if "dropout" in name and isinstance(rate, float):
                setattr(module, name, 0.0)
