"""Training steps that are replayed from a graph, against the same steps run plainly."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import accel_detr
from accel_detr.checkpoints.trainable import switch_dropout_off
from tests.support import tiny
from tests.support.checks import assert_same_gradients
from tests.support.graph_contract import batch, replays
from tests.support.shapes import distance, save_model, weights, write_dataset


def inputs(model, seed=0, width=96, counts=(3, 1)):
    return batch(model, seed, width=width) | {"labels": tiny.random_labels(counts, seed=seed)}


@pytest.fixture
def pair(gpu):
    """The same model without and with graphs, each after one step."""

    def make(case="detr-native", precision="fp32", **changes):
        plain = accel_detr.optimize(tiny.stock_model(case, shallow=True, **changes), "cuda", precision).train()
        if "dropout" not in changes:
            switch_dropout_off(plain)
        models = plain, accel_detr.optimize(copy.deepcopy(plain), "cuda", precision, graphs=True)
        for model in models:
            torch.manual_seed(0)
            model(**inputs(model)).loss.backward()
            model.zero_grad()
        return models

    return make


@tiny.cases("detr-native", "rt-detr", exhaustive=tiny.TRAINABLE)
def test_replays_see_new_weights_pixels_and_labels(pair, case):
    plain, graphed = pair(case, **{"num_denoising": 10} if case == "rt-detr" else {})
    for seed, counts in enumerate([(2, 5), (0, 0)], 1):
        losses = []
        for model in (plain, graphed):
            torch.manual_seed(seed)
            model.zero_grad()
            losses.append(model(**inputs(model, seed, counts=counts)).loss)
            (losses[-1] / 4).backward()
        assert_close(*losses, rtol=1e-4, atol=1e-4)
        assert_same_gradients(plain, graphed)
        assert_close(graphed.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)  # with the norms' statistics
        for parameter in (*plain.parameters(), *graphed.parameters()):
            parameter.data.mul_(1.02)
    assert replays(graphed) == 2


@pytest.mark.parametrize(("case", "changes"), [("detr-native", {"dropout": 0.3}), ("rt-detr", {"num_denoising": 10})])
def test_dropout_and_denoising_are_drawn_at_each_replay(pair, case, changes):
    _, graphed = pair(case, **changes)
    losses = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append(graphed(**inputs(graphed)).loss.item())
    assert losses[0] == pytest.approx(losses[2], rel=1e-5)
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)
    assert replays(graphed) == 3


def test_steps_of_two_shapes_may_wait_for_one_backward(pair):
    plain, graphed = pair()
    for model in (plain, graphed):
        sum(model(**inputs(model, seed, width)).loss for seed, width in enumerate([128, 96, 128, 96])).backward()
    assert_same_gradients(plain, graphed)
    assert (accel_detr.explain(graphed).graphs, replays(graphed)) == (2, 3)
    assert replays(pickle.loads(pickle.dumps(graphed))) == 0


def test_a_loss_of_the_users_own_gets_its_gradients_and_ends_the_graphs(pair):
    plain, graphed = pair("rt-detr", num_denoising=10)

    def step(model):
        torch.manual_seed(1)
        outputs = model(**inputs(model, 1))
        (outputs.loss + 50 * outputs.logits.sin().sum()).backward()

    step(plain)
    with pytest.warns(accel_detr.Notice, match="other outputs than the loss"):
        step(graphed)
    assert_same_gradients(plain, graphed)
    assert_close(graphed.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    step(graphed)
    assert "other outputs" in accel_detr.explain(graphed).no_graph


def test_fp16_gradients_keep_the_scalers_protection(pair):
    plain, graphed = pair(precision="fp16")
    for model in (plain, graphed):
        for scale in (2.0**8, 2.0**8):
            model.zero_grad()
            (scale * model(**inputs(model)).loss).backward()
    assert_same_gradients(plain, graphed)
    assert (replays(graphed), graphed._runtime.steps._scale.item()) == (2, 2.0**8)


def test_what_a_graph_would_freeze_gets_a_graph_of_its_own_or_none(pair):
    plain, graphed = pair(auxiliary_loss=False)
    graphed(**inputs(graphed))
    for model in (plain, graphed):
        model.model.encoder.requires_grad_(False)
        for _ in range(2):
            model.zero_grad()
            with accel_detr.auxiliary_losses(model):
                loss = model(**inputs(model)).loss
            loss.backward()
    assert_same_gradients(plain, graphed)
    assert (accel_detr.explain(graphed).graphs, replays(graphed)) == (2, 2)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()

    seen = []
    graphed.bbox_predictor.register_forward_hook(lambda *_: seen.append(1))
    for _ in range(2):
        graphed(**inputs(graphed))
    assert (seen, accel_detr.explain(graphed).no_graph) == (
        [1, 1],
        "bbox_predictor has a hook, which a replay would skip",
    )


def test_train_takes_the_same_steps_with_graphs(gpu, tmp_path, monkeypatch):
    data, model = write_dataset(tmp_path / "data", train=6), save_model(tmp_path / "model")
    counts, run = [], accel_detr.engine.graphs.training.StepGraphs.run
    monkeypatch.setattr(
        "accel_detr.engine.graphs.training.StepGraphs.run",
        lambda self, *args: (run(self, *args), counts.append(self.replays))[0],
    )
    for name, options in (("plain", {}), ("graphed", {"graphs": True})):
        accel_detr.train(model, data, tmp_path / name, epochs=1, batch_size=2, workers=0, progress=False, **options)
    assert counts == [0, 1, 2]
    assert distance(weights(tmp_path / "plain/last"), weights(tmp_path / "graphed/last")) < 0.02
