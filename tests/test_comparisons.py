"""The comparisons that most tests rest on can fail, for every family."""

import pytest
import torch

from tests.support import tiny
from tests.support.checks import assert_same_outputs, assert_same_training


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.Conv2d)]


@tiny.cases()
def test_outputs_for_a_mirrored_image_are_not_the_same(case):
    stock, optimized = tiny.model_pair(case)
    convolutions(optimized)[0].register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1))
    with pytest.raises(AssertionError):
        assert_same_outputs(stock, optimized)


@tiny.cases("detr-native", "deformable", "rt-detr", "d-fine", "lw-detr", exhaustive=tiny.TRAINABLE)
def test_one_gradient_that_is_two_per_cent_off_is_not_the_same(case):
    stock, optimized = tiny.model_pair(case)
    layers = [module for name, module in optimized.named_modules() if name.endswith("layers.0.self_attn.v_proj")]
    layers[-1].bias.register_hook(lambda gradient: gradient * 1.02)
    with pytest.raises(AssertionError, match=r"v_proj\.bias"):
        assert_same_training(stock, optimized)
