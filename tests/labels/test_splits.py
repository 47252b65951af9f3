"""Each layout's splits are the ones that its tool meant."""

import pytest
from PIL import Image

from accel_detr.errors import InputError
from accel_detr.labels.formats import read_labels, training_splits
from tests.support.labels import (
    CLASSES,
    as_read,
    random_labels,
    write,
    write_coco,
    write_voc,
    write_yolo,
)
from tests.support.photos import write_json
from tests.support.splits import read_split

TRAIN, VAL, NIGHT = random_labels(0), random_labels(1), random_labels(2)
NAMES = "names: [cat, potted plant, 猫]\n"


def splits_of(root):
    parts = [read_split(part) for part in training_splits(root)]
    assert [part.remarks for part in parts] == [[], []]
    return list(map(as_read, parts))


@pytest.mark.parametrize("has_data_file", [False, True])
def test_darknets_lists_are_the_splits(tmp_path, has_data_file):
    write_yolo(tmp_path / "obj", tmp_path / "obj", TRAIN | VAL)
    write(tmp_path / "obj.names", "\n".join(CLASSES))
    names = ("a.txt", "b.txt") if has_data_file else ("Train.txt", "valid.txt")
    for name, labels in zip(names, (TRAIN, VAL), strict=True):
        write(tmp_path / name, "\n".join(f"data/obj/{stem}.png" for stem in labels))
    if has_data_file:
        write(tmp_path / "obj.data", "classes = 3\ntrain  = data/a.txt\nvalid=data/b.txt\nnames = data/obj.names")
    assert splits_of(tmp_path) == [TRAIN, VAL]


@pytest.mark.parametrize("line", ["./images/{0}.png ./annotations/{0}.xml", "{0}", "images\\{0}.png"])
def test_lists_beside_voc_files_are_the_splits(tmp_path, line):
    write_voc(tmp_path / "images", tmp_path / "annotations", TRAIN | VAL)
    write(tmp_path / "label_list.txt", "\n".join(CLASSES))
    for name, labels in (("train", TRAIN), ("valid", VAL)):
        write(tmp_path / f"{name}.txt", "\n".join(map(line.format, labels)))
    assert splits_of(tmp_path) == [TRAIN, VAL]


def test_vocs_lists_for_each_class_are_the_splits_and_an_empty_val_is_refused(tmp_path):
    write_voc(tmp_path / "JPEGImages", tmp_path / "Annotations", TRAIN | VAL)
    for name, labels in (("train", TRAIN), ("val", VAL)):
        write(
            tmp_path / f"ImageSets/Main/cat_{name}.txt",
            "\n".join(f"{stem} {n % 2 * 2 - 1:2}" for n, stem in enumerate(labels)),
        )
    assert splits_of(tmp_path) == [TRAIN, VAL]
    write(tmp_path / "ImageSets/Main/val.txt", "\n")
    with pytest.raises(InputError, match=r"val\.txt is empty"):
        read_labels(tmp_path)


def test_a_list_that_differs_from_its_splits_folder_is_refused(tmp_path):
    for split, labels in (("train", TRAIN), ("val", VAL)):
        write_yolo(tmp_path / "images" / split, tmp_path / "labels" / split, labels)
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    write(tmp_path / "val.txt", "\n".join(f"images/val/{stem}.png" for stem in VAL))
    assert splits_of(tmp_path) == [TRAIN, VAL]
    write(tmp_path / "val.txt", "images/train/p0-1.png")
    with pytest.raises(InputError, match=r"val\.txt lists other images than .*images/val"):
        read_labels(tmp_path)


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_a_split_of_another_name_is_named_and_can_be_read(tmp_path, kind):
    for split, labels in (("Train", TRAIN), ("night", NIGHT)):
        if kind == "coco":
            (tmp_path / "annotations").mkdir(exist_ok=True)
            write_coco(tmp_path / "images" / split, labels).rename(tmp_path / f"annotations/instances_{split}.json")
        elif kind == "yolo":
            write_yolo(tmp_path / "images" / split, tmp_path / "labels" / split, labels)
            write(tmp_path / "data.yaml", NAMES + "Train: images/Train\nnight: images/night\nversion: 2")
        else:
            write_voc(tmp_path / "JPEGImages", tmp_path / "Annotations", labels)
            write(tmp_path / f"ImageSets/Main/{split}.txt", "\n".join(labels))
    (remark,) = read_split(training_splits(tmp_path)[0]).remarks
    assert ("also has the split night" in remark, as_read(read_labels(tmp_path, "night"))) == (True, NIGHT)


def test_a_path_that_leads_nowhere_is_not_swapped_for_another_in_silence(tmp_path):
    for split, labels in (("train", TRAIN), ("val", VAL)):
        write_yolo(tmp_path / "images" / split, tmp_path / "labels" / split, labels)
    write(tmp_path / "data.yaml", NAMES + "train: images/train\nval: ../night/images/val")
    with pytest.raises(InputError, match=r"\.\./night/images/val does not exist"):
        read_labels(tmp_path)
    write(tmp_path / "data.yaml", NAMES + "train: ../night/images/train\nval: ../night/images/val")
    assert "is read without night/" in read_labels(tmp_path).remarks[0]


@pytest.mark.parametrize("contents", ["", "{}", "<html>", '{"images": [{"id": 1'])
@pytest.mark.parametrize("name", ["annotations/instances_{}2017.json", "{}/_annotations.coco.json", "{}.json"])
def test_a_broken_validation_file_does_not_leave_the_training_file_to_be_scored(tmp_path, name, contents):
    image = {"id": 1, "file_name": "a.png"}
    write_json(write(tmp_path / name.format("train"), ""), {"images": [image], "categories": [{"id": 1, "name": "a"}]})
    (tmp_path / "train").mkdir(exist_ok=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "train/a.png")
    assert len(read_labels(tmp_path).images) == 1
    write(tmp_path / name.format("valid"), contents)
    with pytest.raises(InputError, match=name.format("valid")):
        read_labels(tmp_path)


@pytest.mark.parametrize("start", ["Pets-1", "/content/Pets-1"])
def test_roboflows_download_moves_train_and_val_and_not_test(tmp_path, start):
    for split, labels in (("train", TRAIN), ("valid", VAL), ("test", NIGHT)):
        write_yolo(tmp_path / split / "images", tmp_path / split / "labels", labels)
    paths = f"test: ../test/images\ntrain: {start}/train/images\nval: {start}/valid/images"
    write(tmp_path / "data.yaml", NAMES + paths)
    assert [as_read(read_labels(tmp_path, split)) for split in ("train", "val", "test")] == [TRAIN, VAL, NIGHT]


@pytest.mark.parametrize("line", ["{}.png", "data/{split}/{}.png", "{split}/{}.png 1,2,30,40,0 5,6,7,8,1"])
@pytest.mark.parametrize("names", [("train", "valid"), ("trainval", "val"), ("train_list", "val_list")])
def test_lists_at_the_top_of_a_voc_set_find_its_files_in_any_folder(tmp_path, names, line):
    for name, split, labels in zip(names, ("train", "valid"), (TRAIN, VAL), strict=True):
        write_voc(tmp_path / split, tmp_path / split, labels)
        write(tmp_path / f"{name}.txt", "\n".join(line.format(stem, split=split) for stem in labels))
    assert splits_of(tmp_path) == [TRAIN, VAL]


@pytest.mark.parametrize(("whole", "other"), [("default", "dog_default"), ("trainval", "small_train")])
def test_a_classs_list_does_not_take_the_place_of_the_whole(tmp_path, whole, other):
    write_voc(tmp_path / "JPEGImages", tmp_path / "Annotations", TRAIN)
    write(tmp_path / f"ImageSets/Main/{whole}.txt", "\n".join(TRAIN))
    write(tmp_path / f"ImageSets/Main/{other}.txt", "p0-1  1")
    assert as_read(read_labels(tmp_path)) == TRAIN


@pytest.mark.parametrize("line", ["/content/img/{}.png", "obj/{}.JPG"])
def test_a_stale_list_finds_its_images_by_their_names_or_says_so(tmp_path, line):
    write_yolo(tmp_path / "obj", tmp_path / "obj", TRAIN | VAL)
    write(tmp_path / "obj.names", "\n".join(CLASSES))
    write(tmp_path / "obj.data", "train = data/train.txt\nvalid = data/test.txt")
    write(tmp_path / "train.txt", "\n".join(map(line.format, TRAIN)))
    with pytest.raises(InputError, match=r"The val of .*obj\.data leads to no images"):
        read_labels(tmp_path)
    write(tmp_path / "test.txt", "\n".join(map(line.format, VAL)))
    dataset = read_labels(tmp_path)
    assert (as_read(dataset), "found by their names" in dataset.remarks[0]) == (VAL, True)
    write(tmp_path / "test.txt", "\n".join(map(line.format, NIGHT)))
    with pytest.raises(InputError, match=r"None of the images that .*test\.txt lists"):
        read_split(training_splits(tmp_path)[1], lambda fault: None)
