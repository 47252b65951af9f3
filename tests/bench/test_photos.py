import json

import numpy as np
import pytest

from accel_detr import Detections
from accel_detr.bench.photos import pair_up
from tests.support.dense import needs_dense_kernels
from tests.support.photos import save_photos


def found(*rows):
    """From (left, right, score, class)."""
    left, right, scores, classes = np.array(rows, np.float32).reshape(-1, 4).T
    boxes = np.column_stack([left, 0 * left, right, 0 * left + 1])
    return Detections(None, boxes=boxes, scores=scores, label_ids=classes, labels=list(classes))


def test_a_box_pairs_with_one_box_of_its_class_at_most():
    first = found((0, 10, 0.9, 1), (0, 9, 0.8, 1), (20, 30, 0.7, 1), (40, 50, 0.6, 1))
    second = found((0, 10, 0.85, 1), (20, 30, 0.7, 2), (46, 56, 0.6, 1))
    assert pair_up(first, second) == pytest.approx(np.array([[1, 0.05]]), abs=1e-6)
    assert len(pair_up(first, found())) == len(pair_up(found(), found())) == 0


@needs_dense_kernels
@pytest.mark.usefixtures("no_half_hardware")
def test_the_command(cli, checkpoint, tmp_path):
    command = ["bench", "--model", checkpoint, "--images", save_photos(tmp_path, 3)[0].parent, "--precision", "int8"]
    result = json.loads(cli(*command, "--threshold", 0, "--json")[1])
    assert (result["precision"], result["images"], result["detections"]) == ("int8", 3, 36)
    assert result["kept"] + result["added"] == 36
    assert 0.9 < result["median_iou"] < 1
    assert "0 of fp32's 0 kept, and 0 added" in cli(*command, "--threshold", 1)[1]
    assert "Name one, such as --precision int8" in cli(*command[:-2])[2]
    assert "Both sides would run in fp32" in cli(*command[:-1], "auto")[2]
    (tmp_path / "001.png").write_text("<html>")
    assert "001.png is not an image" in cli(*command)[2]
