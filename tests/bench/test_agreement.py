"""The checks that benchmarks rely on must be able to fail."""

import pytest
import torch

from accel_detr.bench.agreement import compare_as_sets, compare_outputs, compare_replay
from tests.support.tiny import cases, padded_batch, stock_model

HALF = pytest.mark.parametrize("half", [False, True])


def passes(*differences):
    return all(gap.largest <= gap.allowed for gap in differences)


def outputs(queries=300):
    return {"logits": torch.randn(2, queries, 5) - 4, "pred_boxes": torch.rand(2, queries, 4)}


def rounded(result):
    return {name: tensor.bfloat16().float() for name, tensor in result.items()}


def test_rounding_and_another_order_pass():
    expected, order = outputs(), torch.randperm(300)
    assert passes(compare_as_sets(expected, {name: t[:, order] for name, t in expected.items()}, half=False))
    assert passes(compare_as_sets(expected, {name: t[:, order] for name, t in rounded(expected).items()}, half=True))
    assert passes(*compare_outputs(lambda: expected, lambda: rounded(expected), half=True).values())


FAULTS = {
    "unrelated boxes": lambda right: {"pred_boxes": torch.rand_like(right["pred_boxes"])},
    "unrelated scores": lambda right: {"logits": torch.randn_like(right["logits"]) - 4},
    "other queries' scores": lambda right: {"logits": right["logits"].roll(1, 1)},
    "shifted scores": lambda right: {"logits": right["logits"] + 0.5},
    "one query for all": lambda right: {name: t[:, :1].expand_as(t) for name, t in right.items()},
    "the first image's results twice": lambda right: {name: t[:1].expand_as(t) for name, t in right.items()},
    "one NaN": lambda right: {"logits": right["logits"].index_fill(1, torch.tensor(7), torch.nan)},
}


@HALF
@pytest.mark.parametrize("queries", [100, 300, 900])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_results_fail(fault, queries, half):
    right = outputs(queries)
    wrong = right | FAULTS[fault](right)
    assert not passes(compare_as_sets(right, wrong, half))
    assert not passes(*compare_outputs(lambda: right, lambda: wrong, half, int8=half).values())


@HALF
@cases("detr", "deformable", "rt-detr", "rf-detr")
@torch.no_grad()
def test_a_stale_replay_fails_however_little_the_model_reacts(case, half):
    model = stock_model(case, shallow=True)
    inputs = padded_batch(model)
    first = model(**inputs)
    assert passes(compare_replay(model, model, inputs, half))
    assert not passes(compare_replay(model, lambda **_: first, inputs, half))
