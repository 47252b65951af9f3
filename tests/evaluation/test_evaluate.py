import contextlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import accel_detr
from accel_detr import Detector
from tests.support.commands import torchrun
from tests.support.photos import save_checkpoint, save_photos, write_json
from tests.support.shapes import save_model

#: The model's label id -> the set's id and name.
CATEGORIES = {0: (7, "Cat"), 1: (2, "sofa"), 3: (40, "potted_plant"), 4: (41, "kitten")}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Some of the model's own boxes, moved a little, so that AP is neither 0 nor 1; and pycocotools' verdict."""
    folder, draw = tmp_path_factory.mktemp("labelled"), np.random.default_rng(0)
    detector = Detector.from_pretrained(
        save_checkpoint(folder / "model", "conditional-native"), threshold=0, clip=False
    )
    results = detector(save_photos(folder / "images", 9))
    found = [
        entry
        for index, result in enumerate(results)
        for entry in result.to_coco(index)
        if entry["category_id"] in CATEGORIES
    ]
    found = [entry | {"category_id": CATEGORIES[entry["category_id"]][0]} for entry in found]
    truth = [
        entry
        | {"id": number, "bbox": (entry["bbox"] * draw.uniform(0.9, 1.1, 4)).tolist(), "iscrowd": int(number % 9 == 0)}
        for number, entry in enumerate(found[60::7], 1)
    ]
    document = {
        "info": {},
        "images": [{"id": index, "file_name": f"{index:03}.png"} for index in range(9)],
        "categories": [{"id": number, "name": name} for number, name in CATEGORIES.values()],
        "annotations": [entry | {"area": entry["bbox"][2] * entry["bbox"][3]} for entry in truth],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(write_json(folder / "labels.json", document))
        evaluator = COCOeval(coco, coco.loadRes(found), "bbox")
        for step in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
            step()
    flags = ["--model", folder / "model", "--annotations", folder / "labels.json", "--images", folder / "images"]
    return folder, flags, evaluator.stats


def test_metrics_equal_pycocotools(cli, labelled):
    _, flags, expected = labelled
    code, output, _ = cli("eval", *flags, "--json", "--map", "kitten=猫")
    report = json.loads(output)
    assert code == 0
    assert 0.01 < report["AP"] < 0.9
    assert [-1 if value is None else value for value in list(report.values())[:12]] == pytest.approx(expected, abs=1e-3)
    assert np.mean([row["AP50"] for row in report["per_class"].values()]) == pytest.approx(report["AP50"])
    assert report["renamed_classes"]["sofa"] == "couch"


def test_classes_without_a_match_are_reported(cli, labelled):
    _, output, _ = cli("eval", *labelled[1])
    assert "Images: 9. Classes: 3." in output
    assert "no such class (see --map): kitten (" in output
    merged = json.loads(cli("eval", *labelled[1], "--map", "kitten=cat", "--json")[1])["per_class"]
    assert list(merged) == ["Cat + kitten", "sofa", "potted_plant"]
    assert "no class 'tiger'" in cli("eval", *labelled[1], "--map", "kitten=tiger")[2]
    assert "annotations have no class 'kiten'" in cli("eval", *labelled[1], "--map", "kiten=cat")[2]


def test_the_detectors_threshold_and_classes_do_not_matter(labelled):
    folder, _, expected = labelled
    detector = Detector.from_pretrained(folder / "model", threshold=0.99, classes=["cat"])
    result = accel_detr.evaluate(detector, folder / "labels.json", folder / "images", class_map={"kitten": "猫"})
    assert result.metrics["AP"] == pytest.approx(expected[0], abs=1e-3)
    assert (detector.threshold, detector.classes, detector.clip) == (0.99, ["cat"], True)

    detector.model.config.id2label = {number: f"LABEL_{number}" for number in range(5)}
    with pytest.raises(ValueError, match=r"no class 'Cat'.*It has 'LABEL_0'.*--map"):
        accel_detr.evaluate(detector, folder / "labels.json", folder / "images")


@pytest.mark.slow
def test_two_processes_print_one_result(labelled):
    _, flags, expected = labelled
    assert json.loads(torchrun("eval", *flags, "--json", "--map", "kitten=猫"))["AP"] == pytest.approx(
        expected[0], abs=1e-3
    )


@pytest.mark.usefixtures("no_half_hardware")
@pytest.mark.filterwarnings("default::accel_detr.errors.Notice")
def test_precisions_side_by_side_get_what_each_gets_alone(cli, labelled):
    command = ["eval", *labelled[1], "--precision"]
    together = json.loads(cli(*command, "fp32", "int8", "--json")[1])
    for precision, row in together.items():
        assert row.pop("model_ms") > 0
        row.pop("ran_as")
        assert row == json.loads(cli(*command, precision, "--json")[1])
    lines = cli(*command, "fp32", "bf16")[1].splitlines()
    assert lines[2].startswith(f"bf16 (as fp32)  {together['fp32']['AP']:8.4f}")
    assert "+0.0000" in lines[2]
    assert "no such class" in lines[-1]


def test_a_cap_on_the_score_is_named_and_can_be_raised(cli, tmp_path):
    """The labels are a model's own 150 best boxes, of which its processor takes 100."""
    model = save_model(tmp_path / "model", "deformable", names=("cat",), num_queries=150)
    detector = Detector.from_pretrained(model, threshold=0, clip=False)
    detector.least_candidates = 150
    (result,) = detector(save_photos(tmp_path / "images", 1))
    document = {"images": [{"id": 1, "file_name": "000.png"}], "categories": [{"id": 0, "name": "cat"}]}
    flags = ["eval", "--model", model, "--data", tmp_path, "--json", "--quiet"]
    write_json(tmp_path / "result.json", document | {"annotations": result.to_coco(1)})
    _, output, messages = cli(*flags)
    assert json.loads(output)["AR100"] == pytest.approx(100 / 150, abs=0.01)
    assert "caps the score" in messages
    assert "--max-detections 150" in messages
    _, output, messages = cli(*flags, "--max-detections", 150)
    assert (json.loads(output)["AR150"], messages) == (pytest.approx(1, abs=0.01), "")
    smaller = replace(result, boxes=result.boxes * 0.9)
    write_json(tmp_path / "result.json", document | {"annotations": result.to_coco(1) + smaller.to_coco(1)})
    assert "more boxes than the model's 150 queries" in cli(*flags, "--max-detections", 300)[2]
