import pytest
import torch

import accel_detr
from accel_detr.models.families import FAMILIES
from tests.support.checks import assert_same_gradients
from tests.support.tiny import TRAINABLE, V5, cases, padded_batch, random_labels, stock_model

CHANGED_BY_THE_FLAG = ("detr", "table-transformer", "conditional")


@cases(*CHANGED_BY_THE_FLAG)
@pytest.mark.parametrize("prepare", [lambda model: model, accel_detr.optimize], ids=["stock", "optimized"])
def test_each_layers_loss_is_that_of_a_stock_model_that_ends_there(case, prepare):
    stock, model = (stock_model(case, auxiliary_loss=False, decoder_layers=3).train() for _ in range(2))
    inputs = padded_batch(stock) | {"labels": random_labels()}
    layers, expected = stock.model.decoder.layers, []
    for depth in (1, 2, 3):
        stock.model.decoder.layers = layers[:depth]
        expected.append(stock(**inputs))
    total = sum(outputs.loss for outputs in expected)
    total.backward()

    with accel_detr.auxiliary_losses(prepare(model)):
        actual = model(**inputs)
    actual.loss.backward()
    for layer, outputs in zip([*actual.auxiliary_outputs, actual], expected, strict=True):
        for name in ("logits", "pred_boxes"):
            torch.testing.assert_close(layer[name], outputs[name], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual.loss, total, rtol=1e-4, atol=0)
    assert_same_gradients(stock, model)


@torch.no_grad()
@cases(*TRAINABLE)
def test_the_table_knows_whose_forward_the_flag_changes(case):
    off, on = (stock_model(case, auxiliary_loss=flag) for flag in (False, True))
    on.load_state_dict(off.state_dict())
    inputs = padded_batch(off)
    is_changed = not off(**inputs).logits.equal(on(**inputs).logits)
    assert is_changed == FAMILIES[off.config.model_type].auxiliary_flag_changes_forward == (case in CHANGED_BY_THE_FLAG)

    inputs["labels"] = random_labels()
    expected = accel_detr.optimize(on).train()(**inputs)
    with accel_detr.auxiliary_losses(on):
        assert on(**inputs).loss == expected.loss
    with accel_detr.auxiliary_losses(accel_detr.optimize(off).train()):
        actual = off(**inputs)
    assert actual.loss_dict.keys() == expected.loss_dict.keys()
    assert is_changed or actual.loss == expected.loss
    assert (off.config.auxiliary_loss, on.config.auxiliary_loss) == (False, True)


@torch.no_grad()
def test_an_error_leaves_the_model_as_it_was():
    model = stock_model(auxiliary_loss=False)
    expected = model(**padded_batch(model)).logits
    with pytest.raises(KeyError), accel_detr.auxiliary_losses(model):
        raise KeyError
    assert model(**padded_batch(model)).logits.equal(expected)


@torch.no_grad()
@cases(*CHANGED_BY_THE_FLAG)
def test_outputs_as_tuples(case):
    model = stock_model(case, auxiliary_loss=False).model
    inputs = padded_batch(model) | {"output_hidden_states": True, "return_dict": False}
    expected = model(**inputs)[0]
    with accel_detr.auxiliary_losses(model):
        assert model(**inputs)[0].equal(expected)


@pytest.mark.skipif(not V5, reason="4.55 has no gradient checkpointing for DETR")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    plain, checkpointed = (stock_model(auxiliary_loss=False).train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        with accel_detr.auxiliary_losses(model):
            loss = model(**padded_batch(model), labels=random_labels()).loss
        loss.backward()
    assert_same_gradients(plain.model.decoder, checkpointed.model.decoder)
