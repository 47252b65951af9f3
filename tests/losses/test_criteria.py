"""The criteria against transformers 5, on the same predictions and on its own denoising queries."""

import json
import random

import pytest
import torch
from torch.testing import assert_close

import accel_detr
from accel_detr.bench.stock import HAS_CURRENT_LOSSES, stock_loss
from accel_detr.models.families import FAMILIES
from tests.support.host import host_traffic
from tests.support.losses import KINDS, STORED, criterion, digest, problem

EACH_KIND = pytest.mark.parametrize("family", KINDS)
needs_v5 = pytest.mark.skipif(not HAS_CURRENT_LOSSES, reason="4.55 is no oracle; see the stored results")
pytestmark = pytest.mark.filterwarnings("ignore:.*more boxes than")


def assert_equals_stock(case):
    expected, expected_gradients, expected_auxiliary = case.solve(stock_loss(case.config))
    actual, gradients, auxiliary = case.solve(criterion(case))
    assert_close(actual, expected, rtol=1e-5, atol=1e-7)
    for layer in expected_auxiliary or []:  # Grounding DINO's also hold their prompt
        layer.pop("label_maps", None), layer.pop("text_mask", None)
    assert_close(auxiliary, expected_auxiliary, rtol=0, atol=0)
    assert gradients.keys() == expected_gradients.keys()
    for name, wanted in expected_gradients.items():
        assert (gradients[name] - wanted).norm() <= 1e-5 * wanted.norm(), name


@needs_v5
@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.criterion])
@pytest.mark.parametrize("seed", range(8))
def test_random_batches(family, seed):
    draw = random.Random(seed)
    counts = [draw.choice([0, 1, 2, 5, 8, 9, 12, 20]) for _ in range(draw.randint(1, 4))]
    denoising = 0 if (family, seed) == ("deimv2", 0) else [16, 5, 0][seed % 3]  # a documented difference
    assert_equals_stock(problem(family, counts, seed, auxiliary_loss=seed != 0, num_denoising=denoising))


@needs_v5
@EACH_KIND
def test_a_batch_without_boxes(family):
    assert_equals_stock(problem(family, (0, 0)))


@needs_v5
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("detr", {"eos_coefficient": 0.4, "class_cost": 9, "bbox_cost": 1, "giou_loss_coefficient": 7}),
        ("detr", {"num_labels": 1, "decoder_layers": 1}),
        ("conditional_detr", {"focal_alpha": 0.6, "giou_cost": 9, "bbox_loss_coefficient": 1}),
        ("conditional_detr", {"focal_alpha": -1.0}),
        ("rt_detr", {"use_focal_loss": False, "focal_loss_gamma": 1.5, "focal_loss_alpha": 0.3}),
        ("rt_detr", {"matcher_gamma": 0.5, "matcher_alpha": 0.9, "matcher_class_cost": 9.0, "weight_loss_vfl": 3.0}),
        ("d_fine", {"reg_scale": 8.0, "up": 0.25, "max_num_bins": 16, "weight_loss_ddf": 4.0}),
        ("d_fine", {"decoder_layers": 1}),
        ("deimv2", {"use_dense_one_to_one": False, "mal_alpha": 0.5}),
        ("deimv2", {"focal_loss_gamma": 1.5, "weight_loss_mal": 3.0, "num_queries": 8}),
        ("lw_detr", {"group_detr": 1, "focal_alpha": 0.6, "class_loss_coefficient": 3}),
        ("rf_detr", {"decoder_layers": 1, "class_cost": 9}),
        ("grounding-dino", {"two_stage": False, "focal_alpha": -1.0, "class_cost": 9.0}),
    ],
)
def test_every_setting_is_honoured(family, settings):
    assert_equals_stock(problem(family, **settings))


@needs_v5
@EACH_KIND
def test_confident_predictions(family):
    case = problem(family)
    case.predictions["outputs_class"] *= 2 if family == "lw_detr" else 8  # its own loss takes the log of 1 - p
    assert_equals_stock(case)


@EACH_KIND
def test_stored_results_of_transformers_5(family):
    case, stored = problem(family), json.loads(STORED.read_text())[family]
    assert digest(case, criterion(case)) == pytest.approx(stored, rel=1e-5, abs=1e-7)
    if HAS_CURRENT_LOSSES:
        assert digest(case, stock_loss(case.config)) == pytest.approx(stored, rel=1e-5, abs=1e-7)
    elif family in ("rt_detr", "d_fine"):
        assert digest(case, stock_loss(case.config))["loss"] != pytest.approx(stored["loss"], rel=1e-3)


@EACH_KIND
def test_neither_the_bucket_nor_the_padding_matters(family):
    case = problem(family)
    padded = accel_detr.pad_targets(case.labels, buckets=[40])
    padding = torch.arange(40) >= padded["counts"][:, None]
    padded["boxes"][padding], padded["class_labels"][padding] = torch.nan, -100
    assert_close(case.solve(criterion(case), padded)[:2], case.solve(criterion(case))[:2])


@EACH_KIND
@pytest.mark.parametrize("where", ["outputs_class", "outputs_coord"])
def test_one_diverged_prediction_shows_in_the_loss(family, where):
    case = problem(family)
    batch_first = "enc_topk_logits" in case.predictions
    case.predictions[where][(1, 0, -1, 0) if batch_first else (0, 1, -1, 0)] = torch.nan  # of the image without boxes
    assert case.solve(criterion(case))[0]["loss"].isnan()


@EACH_KIND
@pytest.mark.parametrize(("key", "value"), [("class_labels", 24), ("class_labels", -1), ("boxes", -0.1), ("counts", 9)])
def test_bad_labels_on_a_device_are_caught_by_the_solver_or_spoil_the_step(family, key, value, monkeypatch):
    monkeypatch.setattr("accel_detr.losses.targets._is_readable", lambda *_: False)  # as on an accelerator
    case = problem(family)
    padded = accel_detr.pad_targets(case.labels)
    padded[key][2] = value
    with pytest.raises(ValueError, match=r"Box 0 of image 2|Image 2 has a count"):
        case.solve(criterion(case), padded)

    def solver_that_cannot_raise(cost, counts):
        return accel_detr.ops.linear_assignment(cost, counts.clamp(min=0))

    terms, gradients, _ = case.solve(type(criterion(case))(solver_that_cannot_raise), padded)
    assert terms["loss"].isnan()
    assert gradients["outputs_class"].isnan().any()


@EACH_KIND
def test_boxes_without_area_give_a_finite_loss(family):
    case = problem(family)
    case.labels[0]["boxes"][:, 2:] = 0
    case.predictions["outputs_coord"][..., 2:] = 0
    terms, gradients, _ = case.solve(criterion(case))
    assert all(tensor.isfinite().all() for tensor in (*terms.values(), *gradients.values()))


@pytest.mark.parametrize("family", [kind for kind in KINDS if "dino" not in kind])  # the model passes that another form
def test_the_solver_is_called_once_and_nothing_else_reads_a_value(family, monkeypatch):
    monkeypatch.setattr("accel_detr.losses.targets._is_readable", lambda *_: False)
    case, calls = problem(family), []

    def solver(cost, counts):
        calls.append((cost.shape, cost.dtype))
        return torch.zeros_like(cost[:, 0], dtype=torch.long) - 1

    padded = accel_detr.pad_targets(case.labels)
    with host_traffic() as traffic:
        case.solve(type(criterion(case))(solver), padded)
    assert traffic == ([], [])
    sets = (4 if any(name.startswith("enc") for name in case.predictions) else 3) * (3 if family == "lw_detr" else 1)
    assert calls == [((sets * 3, 12, 8), torch.float32)]


def test_labels_for_another_batch_size_are_refused():
    case = problem("detr")
    with pytest.raises(ValueError, match="labels for 2 images, but the batch has 3"):
        case.solve(criterion(case), case.labels[:2])


def test_each_image_has_the_phrases_of_its_own_prompt():
    """transformers looks a third image's classes up in the second one's prompt."""
    case = problem("grounding-dino", (2, 2, 2))
    maps, is_text = case._prompt
    expected = case.solve(criterion(case))[0]
    case._prompt = (*maps[:2], maps[2].flip(0)), is_text
    case.labels[2]["class_labels"] = 5 - case.labels[2]["class_labels"]
    assert_close(case.solve(criterion(case))[0], expected)
    case.labels[2]["class_labels"][0] = 6
    with pytest.raises(ValueError, match="past the last phrase"):
        case.solve(criterion(case))
