"""A pickle holds the stock model and our settings."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
from functools import partial

import peft
import pytest
import torch

import accel_detr
from accel_detr.engine.overrides import Override
from tests.support.checks import assert_same_outputs
from tests.support.tiny import V5, cases, model_pair, padded_batch


def overrides_in(model):
    return {name: module._overrides for name, module in model.named_modules() if isinstance(module, Override)}


@cases("detr", "deformable-two-stage", "rt-detr", "d-fine")
@torch.no_grad()
def test_it_names_nothing_of_ours_but_the_function_that_opens_it(case):
    if not V5 and case in ("rt-detr", "d-fine"):
        pytest.skip("in transformers 4.55 the stock model cannot be pickled either")
    model = model_pair(case)[1]
    expected = model(**padded_batch(model)).logits
    stored = pickle.dumps(model, protocol=3)  # which spells each name out
    names = {argument for opcode, argument, _ in pickletools.genops(stored) if opcode.name == "GLOBAL"}
    assert {name for name in names if "accel_detr" in name} == {"accel_detr.pickles blank_module"}
    opened = pickle.loads(stored)
    assert overrides_in(opened) == overrides_in(model)
    assert torch.equal(opened(**padded_batch(model)).logits, expected)
    assert {type(module) for module in accel_detr.restore(opened).modules()} == {
        type(module) for module in accel_detr.restore(model).modules()
    }


def test_a_new_process_opens_it_with_its_settings(tmp_path):
    torch.save(model_pair(backend="reference", compile=True)[1], tmp_path / "model.pt")
    script = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)
report = sys.modules["accel_detr"].explain(model)
print(report.backend, report.mode)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.pt"], text=True)
    assert output.split() == ["reference", "compiled"]


@pytest.mark.parametrize("name", ["cuda", "uninstalled"])
def test_where_its_backend_cannot_run_the_weights_stay_and_get_another(name, monkeypatch):
    stock, optimized = model_pair()
    with monkeypatch.context() as patch:
        patch.setattr(optimized._runtime.backend, "name", name)
        torch.save(optimized, file := io.BytesIO())
    opened = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert (accel_detr.explain(opened).backend, opened.device.type) == ("cpu", "cpu")
    assert_same_outputs(stock, opened)


def test_a_part_opens_as_stock_and_a_copy_of_it_keeps_its_overrides():
    decoder = model_pair()[1].model.decoder
    assert overrides_in(copy.deepcopy(decoder)) == overrides_in(copy.copy(decoder)) == overrides_in(decoder) != {}
    opened = pickle.loads(pickle.dumps(decoder))
    assert not overrides_in(opened)
    assert not [module for module in opened.modules() if {"_runtime", "_model_config"} & vars(module).keys()]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_wrapper_stays_around_its_model(duplicate):
    model = peft.get_peft_model(model_pair()[1], peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    twin, inputs = duplicate(model.eval()), padded_batch(model)
    assert (type(twin), accel_detr.explain(twin).backend) == (type(model), "cpu")
    torch.testing.assert_close(twin(**inputs).logits, model(**inputs).logits, rtol=0, atol=1e-4)


class Watcher:
    def __init__(self, model):
        self.model = model

    def hook(self, *_):
        return None

    def around(self, forward, **inputs):
        return forward(**inputs)


@torch.no_grad()
def logits(model):
    return model(**padded_batch(model)).logits


@pytest.mark.parametrize("name", ["model.encoder", "model.encoder.layers", "bbox_predictor"])
def test_a_part_that_leads_back_to_the_model_may_come_first(name):
    model = model_pair()[1]
    part = model.get_submodule(name)
    list(part.modules())[-1].register_forward_hook(Watcher(model).hook)
    opened_part, opened = pickle.loads(pickle.dumps([part, model]))
    assert (opened.get_submodule(name) is opened_part, overrides_in(opened)) == (True, overrides_in(model))
    assert (type(opened_part), torch.equal(logits(opened), logits(model))) == (type(part), True)


@pytest.mark.filterwarnings("error::accel_detr.Notice")
@pytest.mark.usefixtures("half_hardware")
def test_a_wrapper_around_the_forward_keeps_the_precision():
    stock, model = model_pair("detr-native", precision="bf16")
    model.forward = partial(Watcher(model).around, model.forward)
    opened = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    assert (torch.equal(logits(opened), logits(model)), torch.equal(logits(opened), logits(stock))) == (True, False)


@pytest.mark.parametrize("is_optimized", [False, True])
def test_a_model_inside_another_stays_as_it_was(is_optimized):
    student = model_pair()[1]
    student.teacher = model_pair("rt-detr" if V5 else "deformable", "reference")[is_optimized]
    opened = pickle.loads(pickle.dumps(student))
    assert overrides_in(opened) == overrides_in(student)
    assert accel_detr.explain(opened).backend == "cpu"
    assert not is_optimized or accel_detr.explain(opened.teacher).backend == "reference"
