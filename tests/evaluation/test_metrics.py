import contextlib
import io
import tracemalloc

import numpy as np
import pytest

from accel_detr import evaluate_predictions
from accel_detr.evaluation.coco_matching import judge
from accel_detr.evaluation.coco_metrics import Tally
from accel_detr.labels.dataset import Annotation, LabelledImage, LabelledSet
from benchmarks.scoring import pycocotools_metrics, random_set
from tests.support.photos import photo, write_json


@pytest.mark.parametrize("seed", range(40))
def test_all_metrics_equal_pycocotools(seed):
    """Coarse grids give equal scores, equal overlaps, and overlaps and areas that lie on a limit."""
    classes, detections = (1, 3, 7)[seed % 3], (0, 5, 40, 260)[seed % 4] or seed
    dataset, found = random_set(1 + seed % 9, classes, detections, seed, grid=(0.01, 16)[seed % 2], special=0.15)
    most = (100, 100, 30, 300, 100)[seed % 5]
    overall, per_class = Tally.of(dataset, found, most).metrics()
    with contextlib.redirect_stdout(io.StringIO()):
        expected, expected_per_class = pycocotools_metrics(dataset, found, most)
    assert list(overall.values()) == pytest.approx(expected, abs=1e-9)
    assert [row["AP"] for row in per_class] == pytest.approx(expected_per_class, abs=1e-9)
    assert f"AR{most}" in overall


def score(*rows, notes=(), complete=None):
    cat = Annotation("", 0, (0, 0, 50, 50), 2500, False)
    others = LabelledImage("", (200, 200), [cat])
    dataset = LabelledSet(["cat"], [others, LabelledImage("", (200, 200), list(notes), complete)], [])
    return Tally.of(dataset, [np.array([[*cat.box, 0.5, 0]]), np.array(rows).reshape(-1, 6)]).metrics()[0]["AP"]


def test_an_ignored_box_is_neither_a_miss_nor_a_false_alarm_and_covers_no_smaller_box():
    difficult = [Annotation("", 0, (0, 0, 100, 100), 1e4, False, is_ignored=True)]
    assert score(notes=difficult) == score([0, 0, 100, 100, 0.9, 0], notes=difficult) == 1
    assert score([0, 0, 20, 20, 0.9, 0], notes=difficult) == 0.5


def test_only_a_fully_labelled_class_has_false_alarms():
    assert [score([0, 0, 20, 20, 0.9, 0], complete=known) for known in (frozenset(), frozenset([0]))] == [1, 0.5]


def test_a_detection_takes_few_bytes():
    dataset, found = random_set(200, 1, 100, 0)
    tracemalloc.start()
    tally = Tally(dataset)
    for image, rows in zip(dataset.images, found, strict=True):
        tally.add(judge(image, rows, 100))
    tally.metrics()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 200 * 100


def test_equal_scores_go_by_their_images_ids_as_in_pycocotools():
    dataset, found = random_set(12, 2, 30, 0, grid=16)
    for rows in found:
        rows[:, 4] = rows[:, 4].round(1)
    with contextlib.redirect_stdout(io.StringIO()):
        expected, _ = pycocotools_metrics(dataset, found, 100)
    for number, image in enumerate(dataset.images):
        image.key = str(number)
    dataset.images.reverse()
    assert list(Tally.of(dataset, found[::-1]).metrics()[0].values()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("false_dogs", "false_cats", "expected"), [(299, 0, 1), (300, 0, 0), (0, 199, 1 / 200)])
def test_lvis_counts_300_detections_of_an_image_whatever_their_classes(tmp_path, false_dogs, false_cats, expected):
    photo().save(tmp_path / "a.png")
    labels = {
        "images": [{"id": 1, "file_name": "a.png", "neg_category_ids": [], "not_exhaustive_category_ids": []}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 20, 20]}],
    }
    false = [
        {"category_id": kind, "bbox": [50, 30, 9, 9], "score": 0.9} for kind in [2] * false_dogs + [1] * false_cats
    ]
    found = [{"image_id": 1} | one for one in (*false, labels["annotations"][0] | {"score": 0.05})]
    with pytest.warns(UserWarning, match="as in LVIS"):
        result = evaluate_predictions(
            write_json(tmp_path / "found.json", found), write_json(tmp_path / "a.json", labels)
        )
    assert result.metrics["AP"] == pytest.approx(expected)
