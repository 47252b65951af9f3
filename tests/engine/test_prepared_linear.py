import copy

import peft
import pytest
import torch
from torch import nn

import accel_detr
from accel_detr.cpu import CpuBackend
from tests.support.dense import needs_dense_kernels
from tests.support.tiny import padded_batch, stock_model

pytestmark = needs_dense_kernels


@pytest.fixture(autouse=True)
def _rows_for_both(use_rows):
    use_rows("AVX-512 VNNI")


@pytest.fixture
def prepared(monkeypatch):
    """The precision of each output channel that the backend has prepared."""
    seen, prepare = [], CpuBackend.prepare_linear

    def record(backend, linear):
        result = prepare(backend, linear)
        seen.extend([linear.precision] * (len(linear.weight) if result else 0))
        return result

    monkeypatch.setattr(CpuBackend, "prepare_linear", record)
    return seen


@torch.no_grad()
def logits(model):
    return model(**padded_batch(model)).logits


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_layer_is_prepared_once_but_not_in_a_head(prepared, precision):
    model = accel_detr.optimize(stock_model("detr-native"), "cpu", precision)
    assert torch.equal(logits(model), logits(model))
    in_the_body = sum(layer.out_features for layer in model.model.modules() if isinstance(layer, nn.Linear))
    assert prepared == [precision] * in_the_body


def _edit_in_place(model):
    model.model.encoder.layers[0].self_attn.v_proj.weight.detach().neg_()


def _step(model):
    weight = model.model.encoder.layers[0].self_attn.v_proj.weight
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], 0.5, fused=True).step()


def _edit_unseen(model):
    model.model.encoder.layers[0].self_attn.v_proj.weight.data.neg_()


def _with_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()


def _merge_and_unload(model):
    _with_adapter(model).merge_and_unload()


def _merge(model):
    _with_adapter(model).merge_adapter()


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("change", [_edit_in_place, _step, _edit_unseen, _merge_and_unload, _merge])
def test_changed_weights_are_prepared_again(change, precision):
    model = accel_detr.optimize(stock_model("detr-native"), "cpu", precision)
    before = logits(model)
    change(model)
    assert not torch.equal(logits(model), before)
    assert torch.equal(logits(model), logits(copy.deepcopy(model)))


@torch.inference_mode()
def test_so_are_inference_tensors_that_were_loaded_into_a_part():
    model = accel_detr.optimize(stock_model("detr-native"), "cpu", "int8")
    logits(model)
    model.model.encoder.load_state_dict(copy.deepcopy(model).model.encoder.apply(_reset).state_dict())
    assert torch.equal(logits(model), logits(copy.deepcopy(model)))


def _reset(module):
    if isinstance(module, nn.Linear):
        module.reset_parameters()
