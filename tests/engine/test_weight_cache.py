"""Packed weights follow every change to the model, and are kept otherwise."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import accel_detr
from accel_detr.engine.fingerprint import Fingerprint
from tests.support.checks import assert_same_outputs
from tests.support.ops import RecordedOps, needs_onednn
from tests.support.tiny import model_pair, padded_batch, random_labels, stock_model


def backbone_conv(model):
    return [module for module in model.model.backbone.modules() if isinstance(module, nn.Conv2d)][-1]


def first_block(model):
    return next(module for module in model.modules() if type(module).__name__ == "BasicBlock")


def prepared(model):
    return accel_detr.explain(model).convolutions.prepared


@torch.no_grad()
def logits(model):
    return model(**padded_batch(model)).logits


def load(model):
    model.load_state_dict(stock_model(seed=1).state_dict())


def load_by_assignment(model):
    model.load_state_dict(stock_model(seed=1).state_dict(), assign=True)


def load_one_layer(model):
    backbone_conv(model).load_state_dict(backbone_conv(stock_model(seed=1)).state_dict())


@torch.no_grad()
def edit_a_weight(model):
    backbone_conv(model).weight.mul_(-1)


def edit_a_norm(model):
    first_block(model).bn1.running_mean.add_(1)


def replace_a_parameter(model):
    backbone_conv(model).weight = nn.Parameter(-backbone_conv(model).weight)


def replace_data(model):
    backbone_conv(model).weight.data = -backbone_conv(model).weight.data


def average_by_hand(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.97)


def flip_a_weights_data(model):
    backbone_conv(model).weight.data.neg_()


def edit_a_buffer_through_numpy(model):
    first_block(model).bn1.running_mean.numpy()[:] += 1


def replace_a_module(model):
    first_block(model).act1 = nn.Tanh().eval()


def dilate(model):
    conv = first_block(model).conv1
    conv.dilation = conv.padding = (2, 2)


def add_a_hook(model):
    backbone_conv(model).register_forward_hook(lambda _, args, output: -output)


def edit_data_in_training_mode(model):
    backbone_conv(model.train()).weight.data.mul_(-1)
    model.eval()


def edit_data_after_a_backward(model):
    model(**padded_batch(model)).logits.sum().backward()
    backbone_conv(model).weight.data.mul_(-1)


def round_through_half(model):
    model.bfloat16().float()


def fused_adamw_step(model):
    """With no forward and no change of mode, so that only the step itself can tell."""
    weight = backbone_conv(model).weight.requires_grad_()
    weight.grad = weight.detach().sign()
    torch.optim.AdamW([weight], lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        load,
        load_by_assignment,
        load_one_layer,
        edit_a_weight,
        edit_a_norm,
        replace_a_parameter,
        replace_data,
        average_by_hand,
        flip_a_weights_data,
        edit_a_buffer_through_numpy,
        replace_a_module,
        dilate,
        add_a_hook,
        edit_data_in_training_mode,
        edit_data_after_a_backward,
        round_through_half,
        fused_adamw_step,
    ],
)
def test_never_stale(change):
    stock, optimized = model_pair()
    before = logits(optimized)
    change(stock)
    change(optimized)
    assert_same_outputs(stock, optimized)
    assert (logits(optimized) - before).abs().max() > 2e-3
    assert prepared(optimized) > 0


@torch.inference_mode()
@pytest.mark.parametrize("change", [load, edit_a_weight, edit_a_norm])
def test_never_stale_with_inference_tensors(change):
    stock, optimized = model_pair()
    assert backbone_conv(optimized).weight.is_inference()
    logits(optimized)
    change(stock)
    change(optimized)
    assert_same_outputs(stock, optimized)


def test_optimizing_again_picks_up_an_edit_of_a_few_values():
    stock, optimized = model_pair()
    logits(optimized)
    for model in (stock, optimized):
        backbone_conv(model).weight.data[0, 1] += 1
    assert_same_outputs(stock, accel_detr.optimize(optimized))


def test_running_statistics_updated_behind_the_models_back():
    stock, optimized = model_pair()
    for model in (stock, optimized):
        norm = first_block(model).bn1 = nn.BatchNorm2d(first_block(model).conv1.out_channels, momentum=1.0).eval()
        logits(model)
        norm.train()(torch.arange(norm.num_features * 8.0).view(2, -1, 2, 2))
        norm.eval()
    assert_same_outputs(stock, optimized)


def test_training_and_evaluating_in_turn_follows_stock():
    stock, optimized = model_pair()
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3, fused=True) for model in (stock, optimized)]
    for step in range(3):
        for model, optimizer in zip((stock, optimized), optimizers, strict=True):
            model.train()(**padded_batch(model), labels=random_labels(seed=step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same_outputs(stock.eval(), optimized.eval())


@needs_onednn
def test_kept_across_calls_sizes_eval_and_other_models_steps():
    _, optimized = model_pair()
    logits(optimized)
    fused_adamw_step(stock_model())
    optimized.eval()
    with torch.no_grad(), RecordedOps() as ops:
        optimized(**padded_batch(optimized))
        optimized(**padded_batch(optimized, 160, 224))
    assert ops.fused_convolutions() > 0
    assert ops.count("_reorder_convolution_weight") == ops.count("rsqrt") == 0


def test_a_copy_has_a_cache_of_its_own():
    stock, optimized = model_pair()
    logits(optimized)
    twin = copy.deepcopy(optimized)
    assert prepared(twin) == 0
    load(twin)
    assert_same_outputs(stock_model(seed=1), twin)
    assert prepared(optimized) > 0
    assert_same_outputs(stock, optimized)


def test_deleting_the_model_frees_its_weights_at_once():
    _, optimized = model_pair()
    logits(optimized)
    weight = weakref.ref(backbone_conv(optimized).weight)
    gc.collect()
    gc.disable()
    try:
        del optimized
        assert weight() is None
    finally:
        gc.enable()


def test_nan_weights_do_not_look_like_a_change():
    layer = torch.nn.Linear(4, 4)
    layer.weight.data.fill_(torch.nan)
    assert Fingerprint(layer).holds()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_smallest_change_of_every_value_is_noticed(dtype, layout):
    layer = nn.Conv2d(5, 7, 3).to(dtype=dtype, memory_format=layout)
    for parameter in layer.parameters():
        fingerprint = Fingerprint(layer)
        assert fingerprint.holds()
        parameter.data.copy_(parameter.nextafter(2 * parameter))
        assert not fingerprint.holds()


def test_memory_that_was_freed_is_not_read():
    layer = nn.Linear(4096, 4096)  # large enough to go back to the system
    fingerprint = Fingerprint(layer)
    layer.weight.untyped_storage().resize_(0)
    assert not fingerprint.holds()
    assert Fingerprint(layer).holds()
