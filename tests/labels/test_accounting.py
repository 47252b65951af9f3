"""Whatever looks like labels, a split or a list of classes is used or named. Two readings that differ are refused."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from accel_detr.errors import InputError
from accel_detr.labels.formats import read_labels, read_split, training_splits
from accel_detr.media.images import load_image
from tests.support.labels import (
    CLASSES,
    as_read,
    random_labels,
    voc_document,
    voc_object,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)
from tests.support.photos import write_json

TRAIN, VAL, NIGHT = random_labels(0), random_labels(1), random_labels(2)
NAMES = "names: [cat, potted plant, 猫]\n"


def splits_of(root):
    parts = [read_split(part) for part in training_splits(root)]
    assert [part.remarks for part in parts] == [[], []]
    return list(map(as_read, parts))


def flat_yolo(root, labels):
    write_yolo(root / "images", root / "labels", labels)
    return write(root / "classes.txt", "\n".join(CLASSES))


def test_one_line_says_what_was_read(cli, checkpoint, tmp_path):
    for split, labels in (("train", TRAIN), ("valid", VAL)):
        write_coco(tmp_path / split, labels)
    line = f"Read {tmp_path} as COCO, the split val: valid/_annotations.coco.json. It also has train.\n"
    assert cli("eval", "--data", tmp_path, "--model", checkpoint)[2].startswith(line)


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


def test_files_that_look_like_labels_are_named_and_others_are_not(tmp_path):
    write_coco(tmp_path, TRAIN)
    for name, text in {"README.txt": "Hello", "run/config.json": "{}", "a.png.aux.xml": "<PAMDataset/>"}.items():
        write(tmp_path / name, text)
    assert read_labels(tmp_path).remarks == []
    for name in ("old/a.txt", "old/b.txt", "boxes.csv"):
        write(tmp_path / name, "xmin,ymin")
    assert read_labels(tmp_path).remarks[0].endswith("are not used: boxes.csv, old/a.txt and 1 more beside it")


def test_two_formats_must_agree_or_be_chosen_from(tmp_path):
    write_coco(tmp_path / "images", TRAIN)
    flat_yolo(tmp_path, TRAIN)
    write_voc(tmp_path / "images", tmp_path / "annotations", TRAIN)
    assert (as_read(dataset := read_labels(tmp_path)), dataset.remarks) == (TRAIN, [])
    write(tmp_path / "labels/p0-1.txt", "")
    with pytest.raises(InputError, match=r"as COCO and as YOLO, which differ .* --format coco or --format yolo"):
        read_labels(tmp_path)
    corrected = read_labels(tmp_path, format="yolo")
    assert (as_read(corrected)["p0-1"][1], "_annotations.coco.json" in corrected.remarks[0]) == ([], True)


def test_label_studios_ids_count_and_lists_of_classes_must_agree(tmp_path):
    classes = flat_yolo(tmp_path, TRAIN)
    write(classes, "\n".join(reversed(CLASSES)))
    write_json(tmp_path / "notes.json", {"categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)]})
    assert as_read(read_labels(tmp_path)) == TRAIN
    write(classes, "dog\ncat\n猫")
    with pytest.raises(InputError, match=r"classes\.txt and .*notes\.json name different classes"):
        read_labels(tmp_path)
    file = write(tmp_path / "data.yaml", NAMES + "train: images")
    with pytest.raises(InputError, match=r"data\.yaml and .*classes\.txt .* 0 is 'cat' or 'dog'"):
        read_labels(tmp_path)
    assert as_read(read_labels(file)) == TRAIN


@pytest.mark.parametrize(
    "more", ["0.4 0.45 2", "0.4 0.45 2 0.6 0.5 1", "0 0 0 0.6 0.5 2 0.6 0.5 2 0.3 0.5 2", "0.91 7"]
)
def test_keypoints_and_tracks_after_a_box_are_no_polygon(tmp_path, more):
    flat_yolo(tmp_path, TRAIN)
    write(tmp_path / "labels/p0-1.txt", f"0 0.5 0.5 0.5 0.2 {more}")
    assert as_read(read_labels(tmp_path))["p0-1"][1] == [("cat", [15, 36, 45, 54])]


def test_a_line_that_fits_two_shapes_follows_the_others_or_is_refused(tmp_path):
    flat_yolo(tmp_path, TRAIN)
    write(tmp_path / "labels/p0-1.txt", "0 0.5 0.5 0.5 0.2 0.9 1")
    with pytest.raises(InputError, match=r"p0-1\.txt: line 1: it could be a polygon or a box with keypoints"):
        read_labels(tmp_path)
    for other, box in (("0.9 2", [15, 36, 45, 54]), ("0.9 0.9", [30, 18, 54, 90])):
        write(tmp_path / "labels/p0-2.txt", f"0 0.5 0.5 0.5 0.2 {other}")
        assert as_read(read_labels(tmp_path))["p0-1"][1] == [("cat", box)]


def test_an_image_with_two_label_files_and_images_inside_images(tmp_path):
    flat_yolo(tmp_path, TRAIN)
    write_yolo(tmp_path / "images/gate/images", tmp_path / "labels/gate/images", VAL)
    assert as_read(read_labels(tmp_path)) == TRAIN | VAL
    write(tmp_path / "images/p0-1.txt", "0 0.5 0.5 0.5 0.2")
    with pytest.raises(InputError, match=r"labels/p0-1\.txt: .*images/p0-1\.txt has other labels"):
        read_labels(tmp_path)


def test_a_path_that_leads_nowhere_is_not_swapped_for_another_in_silence(tmp_path):
    for split, labels in (("train", TRAIN), ("val", VAL)):
        write_yolo(tmp_path / "images" / split, tmp_path / "labels" / split, labels)
    write(tmp_path / "data.yaml", NAMES + "train: images/train\nval: ../night/images/val")
    with pytest.raises(InputError, match=r"\.\./night/images/val does not exist"):
        read_labels(tmp_path)
    write(tmp_path / "data.yaml", NAMES + "train: ../night/images/train\nval: ../night/images/val")
    assert "is read without night/" in read_labels(tmp_path).remarks[0]


def test_a_yaml_file_in_utf_16_with_names_that_are_not_indented(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "labels", TRAIN)
    write(tmp_path / "pets.yaml", "train: images\nnc: 3\nnames:\n0: cat\n1: potted plant\n2: 猫", "utf-16")
    assert as_read(read_labels(tmp_path)) == TRAIN


@pytest.mark.parametrize("file", ["classes.txt", "data.yaml", "labels.json", "p0-1.xml"])
def test_text_in_another_encoding_is_refused_with_its_cause(tmp_path, file):
    write_yolo(tmp_path, tmp_path, TRAIN)
    texts = {
        ".txt": "crème",
        ".yaml": "names: [crème]",
        ".json": '{"categories": "crème"}',
        ".xml": "<annotation>crème",
    }
    write(tmp_path / file, texts[(tmp_path / file).suffix], "cp1252")
    with pytest.raises(InputError, match=rf"{file}.*as UTF-8"):
        read_labels(tmp_path)


def test_xml_may_declare_its_encoding_and_wrap_and_turn_its_objects(tmp_path):
    write_images(tmp_path, {"a": ((96, 64), [])})
    numbers = "<cx>40</cx><cy>30</cy><w>40</w><h>20</h><angle>1.570796</angle>"
    turned = f"<object><name>b</name><robndbox>{numbers}</robndbox></object>"
    document = voc_document("", (96, 64), [turned, "<objects>", voc_object("crème", [1, 2, 30, 40]), "</objects>"])
    write(tmp_path / "a.xml", '<?xml version="1.0" encoding="ISO-8859-1"?>' + document, "latin-1")
    assert as_read(read_labels(tmp_path))["a"][1] == [("b", [30, 10, 50, 50]), ("crème", [1, 2, 30, 40])]


@pytest.mark.parametrize(
    ("images", "labels"), [("images", "annots"), ("data", "labels"), ("train_images", "train_annotations")]
)
def test_vocs_folders_by_other_names(tmp_path, images, labels):
    write_voc(tmp_path / images, tmp_path / labels, TRAIN)
    assert as_read(read_labels(tmp_path)) == TRAIN


@pytest.mark.parametrize(
    ("file", "text", "title"),
    [
        ("annotations.xml", "<annotations><version>1.1</version></annotations>", "CVAT's own XML.*COCO 1.0"),
        ("a.json", '{"shapes": [], "imagePath": "a.png"}', "LabelMe"),
        ("a.json", '[{"image": "a.png", "annotations": [{"coordinates": {}}]}]', "CreateML"),
        ("a.json", '[{"annotations": [{"result": [{"original_width": 5}]}]}]', "Label Studio's own"),
        ("metadata.csv", "file_name,objects", "CSV.*metadata.jsonl"),
        ("set.zip", "PK", "archive.*Unpack"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, file, text, title):
    for path in (write(tmp_path / file, text), tmp_path):
        with pytest.raises(InputError, match=title):
            read_labels(path)


def test_a_folder_with_metadata_goes_by_its_folders_names_alone(tmp_path):
    def line(name, stem, labels):
        objects = {"bbox": [box for _, box in labels[stem][1]], "category": [one for one, _ in labels[stem][1]]}
        return json.dumps({"file_name": name, "objects": objects})

    renamed = {f"test_{stem}": value for stem, value in TRAIN.items()}
    lines = []
    for split, labels in (("train", renamed), ("val", VAL)):
        write_images(tmp_path / split, labels)
        lines += [line(f"{split}/{stem}.png", stem, labels) for stem in labels]
    write_images(tmp_path / "test", NIGHT)
    write(tmp_path / "metadata.jsonl", "\r\n".join(lines))
    assert [as_read(read_labels(tmp_path, split, box_format="xyxy")) for split in ("train", None)] == [renamed, VAL]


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


def turned_picture(path, orientation):
    """Returns the upright box of what lies at 5, 10, 20, 30 in the stored picture of 96x64."""
    exif, picture = Image.Exif(), Image.new("L", (96, 64))
    exif[0x0112] = orientation
    picture.paste(255, (5, 10, 20, 30))
    picture.save(path, exif=exif)
    return load_image(path).getbbox()


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("kind", ["yolo", "voc"])
def test_labels_that_cannot_show_a_rotation_are_remarked_on_and_can_be_turned(tmp_path, kind, orientation):
    expected = turned_picture(tmp_path / "a.png", orientation)
    if kind == "yolo":
        write(tmp_path / "a.txt", f"0 {12.5 / 96} {20 / 64} {15 / 96} {20 / 64}")
        write(tmp_path / "classes.txt", "cat")
    else:
        write(tmp_path / "a.xml", voc_document("", (0, 0), [voc_object("cat", [5, 10, 20, 30])]))
    assert "1 labelled images" in read_labels(tmp_path).remarks[0]
    assert read_labels(tmp_path, boxes_on="upright").remarks == []
    np.testing.assert_allclose(read_labels(tmp_path, boxes_on="stored").images[0].annotations[0].box, expected)


def test_label_studios_boxes_are_upright_although_it_states_the_stored_size(tmp_path):
    turned_picture(tmp_path / "a.png", 6)
    notes = [
        {"bbox": [8, 72, 16, 12], "segmentation": []},
        {"bbox": [48, 32, 24, 16], "segmentation": [[48, 32, 72, 48]]},
    ]
    document = {
        "info": {"contributor": "Label Studio"},
        "images": [{"id": 0, "file_name": "a.png", "width": 96, "height": 64}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [note | {"image_id": 0, "category_id": 0} for note in notes],
    }
    dataset = read_labels(write_json(tmp_path / "result.json", document))
    assert as_read(dataset)["a"] == ((64, 96), [("cat", [8, 72, 24, 84]), ("cat", [32, 48, 48, 72])])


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


def test_a_copy_of_another_sets_training_picture_is_not_scored(tmp_path):
    for folder, labels in (("a/train", TRAIN), ("a/valid", VAL), ("b/valid", NIGHT)):
        write_coco(tmp_path / folder, labels)
    shutil.copy(tmp_path / "a/train/p0-1.png", tmp_path / "b/valid/p2-1.png")
    assert {*VAL, *NIGHT} - set(as_read(read_labels([tmp_path / "a", tmp_path / "b"]))) == {"p2-1"}


def test_darknets_data_file_says_which_names_count(tmp_path):
    write_yolo(tmp_path / "obj", tmp_path / "obj", TRAIN)
    write(tmp_path / "pets.names", "\n".join(CLASSES))
    write(tmp_path / "coco.names", "person\nbicycle\ncar")
    write(tmp_path / "pets.data", "names = data/pets.names\ntrain = data/obj")
    assert as_read(read_labels(tmp_path)) == TRAIN
    write(tmp_path / "obj/classes.txt", "\n".join(CLASSES[::-1]))
    with pytest.raises(InputError, match="name different classes"):
        read_labels(tmp_path)
    write(tmp_path / "obj/classes.txt", "\n".join(CLASSES).upper())
    assert as_read(read_labels(tmp_path)) == TRAIN
    write(tmp_path / "all.data", "train = data/train.txt")
    with pytest.raises(InputError, match=r"all\.data and .*pets\.data both name splits"):
        read_labels(tmp_path)


def test_a_yaml_file_must_agree_with_label_studios_ids_and_its_only_split_is_for_training(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "labels", TRAIN)
    write(tmp_path / "data.yaml", NAMES + "default: images")
    assert as_read(read_split(training_splits(tmp_path)[0])) == TRAIN
    write_json(tmp_path / "notes.json", {"categories": [{"id": 1, "name": "cat"}]})
    with pytest.raises(InputError, match=r"data\.yaml and .*notes\.json name different classes"):
        read_labels(tmp_path)
