import sys

import datasets
import pytest

from accel_detr.errors import AccelDetrError, InputError
from accel_detr.labels.dataset import Reading
from accel_detr.labels.formats import read_labels, training_splits
from tests.support.labels import as_read, as_table, random_labels
from tests.support.splits import read_split

# Boxes in every corner, as real sets have: each convention but the right one puts some off the picture.
TELLING = {f"t{i}": ((96, 64), [("cat", [0, 0, 40, 30]), ("猫", [70, 40, 95, 63])]) for i in range(4)}
CONVENTIONS = {
    "xyxy": lambda box, size: box,
    "xywh": lambda box, size: [box[0], box[1], box[2] - box[0], box[3] - box[1]],
    "cxcywh": lambda box, size: [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]],
    "yxyx": lambda box, size: [box[1] / size[1], box[0] / size[0], box[3] / size[1], box[2] / size[0]],
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_convention_is_told_from_the_boxes_or_asked_for(tmp_path, convention):
    as_table(tmp_path, TELLING, CONVENTIONS[convention]).save_to_disk(tmp_path / "set")
    assert as_read(read_labels(tmp_path / "set", box_format=convention)) == TELLING
    if convention == "yxyx":
        with pytest.raises(InputError, match=r"xyxy or yxyx.*--box-format"):
            read_labels(tmp_path / "set")
    else:
        assert as_read(read_labels(tmp_path / "set")) == TELLING


def test_boxes_that_fit_two_conventions_are_not_guessed(tmp_path):
    as_table(tmp_path, {"a": ((96, 64), [("cat", [2, 2, 20, 20])] * 5)}).save_to_disk(tmp_path / "set")
    with pytest.raises(InputError, match="could be xywh or xyxy"):
        read_labels(tmp_path / "set")


def test_parquet_files_as_the_hub_has_them(tmp_path):
    splits = {"train": random_labels(0), "validation": random_labels(1)}
    for name, labels in splits.items():
        as_table(tmp_path, labels).to_parquet(tmp_path / f"set/data/{name}-00000-of-00001.parquet")
    assert [as_read(read_split(part)) for part in training_splits(tmp_path / "set", Reading(box_format="xyxy"))] == [
        *splits.values()
    ]


def test_an_id_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *asked: {("o/n", "full"): {"test": table}}[asked])
    table = as_table(tmp_path, TELLING)
    assert as_read(read_labels("o/n:full")) == TELLING
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(AccelDetrError, match=r"does not exist as a folder.*\[datasets\]"):
        read_labels("o/n")


def test_faults_are_named(tmp_path):
    as_table(tmp_path, TELLING, lambda box, size: box[: 3 if box[0] else 4]).save_to_disk(tmp_path / "short")
    with pytest.raises(InputError, match=r"row 0, object 1: its box .* not four numbers"):
        read_labels(tmp_path / "short")
    as_table(tmp_path, TELLING).rename_column("objects", "things").save_to_disk(tmp_path / "other")
    with pytest.raises(InputError, match="has the columns image, things"):
        read_labels(tmp_path / "other")


@pytest.mark.parametrize("name", ["dev", "eval", "holdout"])
def test_a_split_of_another_name_is_neither_lost_nor_taken_for_training(tmp_path, name):
    splits = {name: random_labels(1), "train": random_labels(0)}
    tables = {split: as_table(tmp_path / split, labels) for split, labels in splits.items()}
    datasets.DatasetDict(tables).save_to_disk(root := tmp_path / "set")
    assert as_read(read_split(training_splits(root, Reading(box_format="xyxy"))[0])) == splits["train"]
    assert as_read(read_labels(root, name if name == "holdout" else None, box_format="xyxy")) == splits[name]
    if name == "holdout":
        with pytest.raises(InputError, match="It has train and holdout"):
            read_labels(root, box_format="xyxy")
