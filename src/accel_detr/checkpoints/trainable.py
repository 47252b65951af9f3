"""Sets a model's modules up for fine-tuning. Its config, and so what is saved, stays as it is."""

import re
from typing import Any

from torch import nn

from accel_detr.models.families import family_of


def choose_parameters(model: Any) -> None:
    """Make every parameter trainable, except those that the family's row names.

    Left to itself, transformers 5 trains every parameter, and 4.55 freezes the whole of a native ResNet.
    """
    frozen = family_of(model.config).frozen_parameters
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen is None or not re.search(frozen, name))


def switch_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, rate in list(vars(module).items()):
            if "dropout" in name and isinstance(rate, float):
                setattr(module, name, 0.0)
