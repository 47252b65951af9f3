import shutil
from pathlib import Path

import pytest

from accel_detr.errors import InputError
from accel_detr.labels.coco import read_coco
from accel_detr.labels.formats import read_labels, training_splits
from accel_detr.training.data_check import check_data
from tests.support.photos import write_json
from tests.support.shapes import write_split


@pytest.mark.parametrize(
    "layout",
    [
        {
            "train/_annotations.coco.json": "train",
            "valid/_annotations.coco.json": "valid",
            "test/_annotations.coco.json": "test",
        },
        {
            "annotations/instances_train2017.json": "train2017",
            "annotations/instances_val2017.json": "val2017",
            "annotations/captions_train2017.json": "x",
        },
        {
            "annotations/instances_Train.json": "images/Train",
            "annotations/instances_Validation.json": "images/Validation",
        },
        {"train.json": "images/train", "val.json": "images/val"},
        {"annotations/instances_default.json": "images/default"},
        {"result.json": "images"},
        {"annotations/custom_train.json": "train2017", "annotations/instances_val.json": "valid"},
        {"train/labels.json": "train/data", "validation/labels.json": "validation/data"},
        {"labels_train.json": "images", "labels_val.json": "val_images"},
    ],
)
def test_layouts(tmp_path, layout):
    root = tmp_path / "test data"  # a word in the root's own name means nothing
    for count, (file, folder) in zip((10, 3, 2), layout.items(), strict=False):
        write_split(root / folder, count, seed=count)
        (root / file).parent.mkdir(exist_ok=True)
        shutil.move(root / folder / "_annotations.coco.json", root / file)
    (root / "run").mkdir()
    write_json(root / "run/config.json", {})
    data = check_data([training_splits(root)], None, queries=12)
    sizes = (len(data.train.images), len(data.validation.images))
    assert (data.findings, data.train.classes) == ([], ["red", "blue"])
    assert sizes == (10, 3) if len(layout) > 1 else (sum(sizes), min(sizes) > 0) == (10, True)
    assert not {image.path for image in data.train.images} & {image.path for image in data.validation.images}
    for file, folder in list(layout.items())[:2]:  # `eval` finds the same, by the file or by the folder
        assert {Path(image.path).parent for image in read_coco(root / file).images} == {root / folder}
    assert file in read_labels(root).description[0]


def test_datumaros_tags_are_passed_over(tmp_path):
    document = write_split(tmp_path / "images/train", 10)
    (tmp_path / "images/train/_annotations.coco.json").unlink()
    (tmp_path / "annotations").mkdir()
    for task in ("instances", "labels", "captions"):
        write_json(tmp_path / f"annotations/{task}_train.json", document)
    assert training_splits(tmp_path)[0].annotations.name == "instances_train.json"
    assert (
        "2 files, such as annotations/captions_train.json, are for other tasks" in read_labels(tmp_path).description[0]
    )


def test_an_unknown_layout_says_what_is_expected(tmp_path):
    with pytest.raises(InputError, match=r"it has no COCO file\. Expected annotations/instances_train\.json"):
        training_splits(tmp_path)


def test_one_report_names_every_fault_and_what_was_done(tmp_path):
    document = write_split(tmp_path / "train", 7, boxes=(1, 1, 1, 1, 1, 3, 0))
    write_split(tmp_path / "valid", 2, seed=1)
    (tmp_path / "train/0.png").unlink()
    (tmp_path / "train/1.png").write_bytes((tmp_path / "train/1.png").read_bytes()[:500])
    notes = document["annotations"]
    notes[2]["bbox"], notes[3]["bbox"] = [50, -5, 30, 20], [63.5, 0, 5, 5]
    notes[4]["iscrowd"] = 1
    notes.append({"id": 99, "image_id": 2, "category_id": 6, "bbox": [1, 1, 9, 9]})
    write_json(tmp_path / "train/_annotations.coco.json", document)

    data = check_data([training_splits(tmp_path)], None, queries=2)
    expected = [
        ("images[0] (id 0): 0.png is not in", "left out"),
        ("1.png (image file is truncated", "left out"),
        ("(id 99): no category has the id 6", "left out"),
        ("(id 2): its box passes the edge", "clipped"),
        ("(id 3): less than a pixel", "left out"),
        ("5.png has 3 boxes and the model 2 queries", "match best"),
    ]
    for finding, (fault, action) in zip(data.findings, expected, strict=True):
        assert fault in finding
        assert finding.endswith(action)
    assert [len(image.annotations) for image in data.train.images] == [1, 0, 0, 3, 0]
    assert data.train.images[0].annotations[0].box == (50, 0, 64, 15)
    assert data.summary[2:] == [
        "Training: 5 images (3 without boxes), 4 boxes.",
        "Validation: 2 images (0 without boxes), 3 boxes.",
        "1 crowd regions are not trained on.",
    ]


def test_classes_are_picked_and_renamed_in_both_splits(tmp_path):
    for seed, split in enumerate(("train", "valid")):
        write_split(tmp_path / split, 4, seed)
    data = check_data([training_splits(tmp_path)], {"Blue": "sky"}, queries=12)
    for part in (data.train, data.validation):
        assert (part.classes, [len(image.annotations) for image in part.images]) == (["sky"], [0, 1, 1, 1])
    with pytest.raises(InputError, match=r"no class 'green'\. It has: shapes, red, blue"):
        check_data([training_splits(tmp_path)], {"green": "green"}, queries=12)


def test_validation_never_borrows_training_pictures_or_loses_a_class_silently(tmp_path):
    write_split(tmp_path / "train", 4)
    document = write_split(tmp_path / "valid", 4, seed=1)
    document["categories"][2]["name"] = "bleu"
    write_json(tmp_path / "valid/_annotations.coco.json", document)
    train, validation = training_splits(tmp_path)
    (finding,) = check_data([(train, validation)], None, queries=12).findings
    assert finding.endswith("training has no class 'bleu': its boxes (3) are left out")
    with pytest.raises(InputError, match="--val-images"):
        check_data([(train, validation.with_images(train.folders))], None, queries=12)


@pytest.mark.parametrize("seed", range(5))
def test_the_held_out_images_have_the_classes_that_were_picked(tmp_path, seed):
    write_split(tmp_path, 12, seed, boxes=(1,))
    assert check_data([training_splits(tmp_path)], {"red": "red"}, queries=12).validation.box_counts() == {0: 1}


def test_a_file_of_no_split_does_not_get_the_training_pictures(tmp_path):
    write_split(tmp_path / "train", 2)
    (tmp_path / "annotations").mkdir()
    file = write_json(tmp_path / "annotations/holdout.json", write_split(tmp_path / "images", 2))
    assert {Path(image.path).parent.name for image in read_coco(file).images} == {"images"}
