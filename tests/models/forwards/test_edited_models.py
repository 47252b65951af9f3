"""Models whose parts the user has replaced must not be taken for stock by the inference shortcuts."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F

import accel_detr
from tests.support.checks import assert_same_outputs
from tests.support.tiny import cases, stock_model

WITH_SHORTCUTS = cases("detr", "deformable-refine", "rt-detr", "d-fine", "deimv2", "lw-detr", "rf-detr")


def edited_pair(case, edit):
    models = [stock_model(case), stock_model(case)]
    for model in models:
        torch.manual_seed(0)
        assert sum(bool(edit(module)) for module in list(model.modules()))
    return models[0].eval(), accel_detr.optimize(models[1].eval())


@WITH_SHORTCUTS
def test_an_activation_that_is_a_function(case):
    def edit(module):
        names = {"activation_fn", "act", "activation"} & {*module._modules, *vars(module)}
        for name in names:
            delattr(module, name)
            setattr(module, name, F.softsign)
        return names

    assert_same_outputs(*edited_pair(case, edit))


@cases("deformable-refine", "rt-detr", "d-fine")
def test_a_head_whose_layers_have_stocks_names(case):
    def edit(module):
        heads = module._modules.get("class_embed")
        for index, head in enumerate(heads or []):
            if isinstance(head, nn.Linear):
                width = head.in_features
                parts = {"fc1": nn.Linear(width, width), "norm": nn.LayerNorm(width), "fc2": head}
                heads[index] = nn.Sequential(OrderedDict(parts))
        return heads

    assert_same_outputs(*edited_pair(case, edit))
