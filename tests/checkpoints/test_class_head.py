import pytest
import torch

from accel_detr.bench.agreement import run_alike
from accel_detr.checkpoints.class_head import known_rows, replace_classes
from accel_detr.models.compat.transformers4 import make_savable
from tests.support.photos import NAMES
from tests.support.tiny import cases, padded_batch, stock_model


@torch.no_grad()
@cases(
    "detr",
    "table-transformer",
    "conditional",
    "dab",
    "deformable",
    "deformable-two-stage",
    "rt-detr",
    "d-fine",
    "deimv2",
    "lw-detr",
    "rf-detr",
)
def test_known_classes_score_as_before_and_the_model_reloads(case, tmp_path):
    old, new = (stock_model(case, **{"num_denoising": 10} if case in ("rt-detr", "d-fine") else {}) for _ in range(2))
    new.config.id2label = dict(enumerate(NAMES))
    names = ["Potted_Plant", "new", "sofa"]
    assert known_rows(new, names) == [3, None, 1]
    replace_classes(new, names, [3, None, 1])
    expected, actual = run_alike(*(lambda model=model: model(**padded_batch(model)) for model in (old, new)))
    torch.testing.assert_close(actual["logits"][..., [0, 2]], expected["logits"][..., [3, 1]], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual["logits"][..., 3:], expected["logits"][..., 5:], rtol=1e-4, atol=1e-4)
    if case == "deformable-two-stage":
        torch.testing.assert_close(actual["query scores"], expected["query scores"])

    make_savable(new).save_pretrained(tmp_path)
    loaded, report = type(new).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.id2label == {0: "Potted_Plant", 1: "new", 2: "sofa"}
    assert loaded(**padded_batch(new)).logits.numpy() == pytest.approx(
        new(**padded_batch(new)).logits.numpy(), abs=1e-4
    )


@torch.no_grad()
@cases("detr", "conditional", "rt-detr", "lw-detr")
def test_a_new_class_takes_neither_scores_nor_queries_from_known_ones(case):
    old, new = stock_model(case), stock_model(case)
    replace_classes(new, ["like 2", "random", *"01234"], [2, None, 0, 1, 2, 3, 4], new=[0, 1])
    expected, actual = run_alike(*(lambda model=model: model(**padded_batch(model)) for model in (old, new)))
    torch.testing.assert_close(actual["logits"][..., 2:], expected["logits"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual.get("query scores"), expected.get("query scores"))
    assert (actual["logits"][..., 0] < actual["logits"][..., 4] - 2).all()
