import torch

import accel_detr
from accel_detr.checkpoints.loading import load_model
from accel_detr.checkpoints.trainable import choose_parameters, switch_dropout_off
from tests.support.shapes import save_model
from tests.support.tiny import TRAINABLE, cases, padded_batch, stock_model


@torch.no_grad()
@cases(*TRAINABLE)
def test_no_dropout_is_left_and_the_config_keeps_its_rates(case):
    rates = [name for name in stock_model(case).config.to_dict() if name.endswith("dropout")]
    model = accel_detr.optimize(stock_model(case, **dict.fromkeys(rates, 0.2))).train()
    inputs, config = padded_batch(model), model.config.to_dict()
    assert not model(**inputs).logits.equal(model(**inputs).logits)
    switch_dropout_off(model)
    assert model(**inputs).logits.equal(model(**inputs).logits)
    assert model.config.to_dict() == config


FROZEN = {
    "detr": (".model.conv1.", ".model.layer1."),
    "table-transformer": (".model.conv1.", ".model.layer1."),
    "dab": (".embedder.", ".stages.0."),
    "deformable-two-stage": (".embedder.", ".stages.0."),
    "rt-detr": (),
    "d-fine": ("decoder.up", "decoder.reg_scale"),
    "deimv2": ("decoder.up", "decoder.reg_scale"),
}


@cases(*FROZEN)
def test_the_same_parameters_learn_on_every_version_of_transformers(case, tmp_path):
    model = load_model(save_model(tmp_path, case, shallow=False))
    choose_parameters(model)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    by_part = [{name for name, _ in model.named_parameters() if part in name} for part in FROZEN[case]]
    assert all(by_part)
    assert frozen == set().union(*by_part)
