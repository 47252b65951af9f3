import json

import datasets
import numpy as np
import pytest

import accel_detr
from accel_detr.errors import InputError
from accel_detr.labels.formats import read_labels
from benchmarks.scoring import pycocotools_metrics
from tests.support import labels as formats
from tests.support.labels import CLASSES, write
from tests.support.photos import write_json

pytestmark = pytest.mark.filterwarnings("ignore:.*has no detection of")


@pytest.fixture(scope="module")
def sets(tmp_path_factory, checkpoint):
    """Some of the model's own boxes as labels, in three formats, and their AP."""
    root, labels = tmp_path_factory.mktemp("sets"), formats.random_labels()
    formats.write_images(root / "coco", labels)
    detector = accel_detr.Detector.from_pretrained(checkpoint, threshold=0)
    for stem, (size, objects) in labels.items():
        found = [one for one in detector(root / f"coco/{stem}.png") if one.label in CLASSES][:3]
        labels[stem] = size, [*objects[:1], *((one.label, [round(x) for x in one.box]) for one in found)]
    formats.write_coco(root / "coco", labels)
    formats.write_yolo(root / "yolo/images", root / "yolo/labels", labels)
    write(root / "yolo/classes.txt", "\n".join(CLASSES))
    formats.write_voc(root / "voc", root / "voc", labels)
    metrics = accel_detr.evaluate(detector, root / "coco").metrics
    assert 0.05 < metrics["AP"] < 0.95
    return root, labels, metrics


@pytest.mark.parametrize("kind", ["yolo", "voc", "table"])
def test_the_same_labels_give_the_same_ap_in_any_format(cli, checkpoint, sets, kind, tmp_path, monkeypatch):
    root, labels, expected = sets
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    if flags := ["--box-format", "xyxy"] * (kind == "table"):
        formats.as_table(tmp_path, labels).save_to_disk(root / kind)
    code, output, _ = cli("eval", "--model", checkpoint, "--data", root / kind, "--json", *flags)
    assert code == 0
    assert {name: json.loads(output)[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "json"])
def test_what_detect_wrote_scores_as_in_pycocotools(cli, checkpoint, sets, suffix, tmp_path, monkeypatch):
    root, dataset = sets[0], read_labels(sets[0] / "coco")
    results = accel_detr.Detector.from_pretrained(checkpoint, threshold=0, classes=CLASSES)(root / "coco")
    rows = [[(*one.box, one.score, CLASSES.index(one.label)) for one in result] for result in results]
    expected = pycocotools_metrics(dataset, [np.array(own).reshape(-1, 6) for own in rows])[0][0]
    cli("detect", root / "coco", "--model", checkpoint, "--threshold", 0, "-o", file := tmp_path / f"out.{suffix}")
    monkeypatch.setattr(accel_detr.Detector, "from_pretrained", None)
    for kind in ("coco", "voc"):
        code, output, _ = cli("eval", "--predictions", file, "--data", root / kind, "--json", "--report", tmp_path)
        assert (code, json.loads(output)["AP"]) == (0, pytest.approx(expected, abs=2e-3))


def perfect(labels):
    return [
        {"image_id": index, "category_id": CLASSES.index(name) + 1, "bbox": [a, b, c - a, d - b], "score": 0.05}
        for index, (_, objects) in enumerate(labels.values())
        for name, (a, b, c, d) in objects
    ]


def test_another_tools_coco_results_go_by_the_labels_ids(sets, tmp_path):
    root, labels, _ = sets
    file = write_json(tmp_path / "results.json", perfect(labels))
    assert accel_detr.evaluate_predictions(file, root / "coco").metrics["AP"] == pytest.approx(1)
    write_json(file, [entry | {"score": 0.5} for entry in perfect(labels) if entry["image_id"]])
    with pytest.warns(UserWarning, match="has no score below 0.50|has nothing for 1 images") as caught:
        assert accel_detr.evaluate_predictions(file, root / "coco").metrics["AP"] < 1
    assert len(caught) == 2


def test_a_table_from_a_spreadsheet(sets, tmp_path):
    root, labels, _ = sets
    rows = [
        f"D:\\photos\\{stem}.png;{name};0,05;" + ";".join(f"{x},0" for x in box)
        for stem, (_, objects) in labels.items()
        for name, box in objects
    ]
    text = "\r\n".join(["My results", "Image;Label;Score;Left;Top;Right;Bottom", ";;;;;;", *rows])
    result = accel_detr.evaluate_predictions(write(tmp_path / "a.CSV", text, "utf-16"), root / "yolo")
    assert result.metrics["AP"] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"score": 93}, "result 0: it needs a score from 0 to 1"),
        ({"bbox": [1, 2, 3]}, "result 0: "),
        ({"category_id": 9}, "no class with the id 9"),
        ({"image_id": 77}, "No image of"),
    ],
)
def test_a_broken_result_is_named(sets, tmp_path, change, cause):
    file = write_json(tmp_path / "results.json", [perfect(sets[1])[0] | change])
    with pytest.raises(InputError, match=cause):
        accel_detr.evaluate_predictions(file, read_labels(sets[0] / "coco"))


def test_another_splits_images_are_not_taken_for_these(tmp_path):
    labels = formats.random_labels()
    formats.write_yolo(tmp_path / "images/val", tmp_path / "labels/val", labels)
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    found = [{"label": "cat", "label_id": 0, "score": 0.01, "box": [1, 1, 9, 9]}]
    for split in ("val", "train"):
        rows = [{"image": f"/elsewhere/images/{split}/{stem}.png", "detections": found} for stem in labels]
        write(tmp_path / f"{split}.jsonl", "\n".join(map(json.dumps, rows)))
    assert accel_detr.evaluate_predictions(tmp_path / "val.jsonl", tmp_path).metrics["AP"] is not None
    with pytest.raises(InputError):
        accel_detr.evaluate_predictions(tmp_path / "train.jsonl", tmp_path)
