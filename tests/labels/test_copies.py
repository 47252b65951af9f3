"""Sets are joined, and neither a copy of a training picture nor a repeated label is scored."""

import json
import shutil

import pytest

from accel_detr.labels.formats import read_labels
from tests.support.labels import (
    CLASSES,
    as_read,
    random_labels,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)

TRAIN, VAL, NIGHT = random_labels(0), random_labels(1), random_labels(2)


def test_a_repeated_label_counts_once(tmp_path):
    write_coco(tmp_path, {stem: (size, objects + objects[:1]) for stem, (size, objects) in TRAIN.items()})
    assert (as_read(dataset := read_labels(tmp_path)), "3 labels" in dataset.remarks[0]) == (TRAIN, True)


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_a_copy_of_a_training_picture_is_not_scored(tmp_path, kind):
    for split, labels in (("train", TRAIN), ("val", VAL)):
        folder = tmp_path / split
        write_coco(folder, labels) if kind == "coco" else {"yolo": write_yolo, "voc": write_voc}[kind](
            folder, folder, labels
        )
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    shutil.copy(tmp_path / "train/p0-1.png", tmp_path / "val/p1-1.png")
    dataset = read_labels(tmp_path)
    assert (set(VAL) - set(as_read(dataset)), "are not scored" in dataset.remarks[-1]) == ({"p1-1"}, True)


def test_sets_are_joined_by_their_classes_names(tmp_path):
    write_coco(tmp_path / "a", TRAIN)
    write_voc(
        tmp_path / "b", tmp_path / "b", {"x": ((96, 64), [("dog", [1, 2, 9, 9]), ("Potted_Plant", [3, 4, 9, 9])])}
    )
    dataset = read_labels([tmp_path / "a", tmp_path / "b", tmp_path / "a/"])
    assert as_read(dataset) == TRAIN | {"x": ((96, 64), [("dog", [1, 2, 9, 9]), ("potted plant", [3, 4, 9, 9])])}


def test_a_copy_of_another_sets_training_picture_is_not_scored(tmp_path):
    for folder, labels in (("a/train", TRAIN), ("a/valid", VAL), ("b/valid", NIGHT)):
        write_coco(tmp_path / folder, labels)
    shutil.copy(tmp_path / "a/train/p0-1.png", tmp_path / "b/valid/p2-1.png")
    assert {*VAL, *NIGHT} - set(as_read(read_labels([tmp_path / "a", tmp_path / "b"]))) == {"p2-1"}


def test_copies_are_found_behind_a_large_coco_file(tmp_path):
    file = write_coco(tmp_path / "train", TRAIN)
    file.write_text(file.read_text() + " " * 60_000_000)
    write_coco(tmp_path / "val", VAL)
    shutil.copy(tmp_path / "train/p0-1.png", tmp_path / "val/p1-1.png")
    assert set(VAL) - set(as_read(read_labels(tmp_path))) == {"p1-1"}


def test_copies_are_found_in_a_folder_with_metadata(tmp_path):
    objects = {"bbox": [[1, 2, 9, 9]], "category": ["cat"]}
    for split, labels in (("train", TRAIN), ("val", VAL)):
        write_images(tmp_path / split, labels)
        lines = [json.dumps({"file_name": f"{stem}.png", "objects": objects}) for stem in labels]
        write(tmp_path / split / "metadata.jsonl", "\n".join(lines))
    shutil.copy(tmp_path / "train/p0-1.png", tmp_path / "val/p1-1.png")
    assert set(VAL) - set(as_read(read_labels(tmp_path, box_format="xyxy"))) == {"p1-1"}
