"""Whatever looks like labels, a split or a list of classes is used or named. Two readings that differ are refused."""

import json

import numpy as np
import pytest
from PIL import Image

from accel_detr.errors import InputError
from accel_detr.labels.formats import read_labels, training_splits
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
from tests.support.splits import read_split

TRAIN, VAL, NIGHT = random_labels(0), random_labels(1), random_labels(2)
NAMES = "names: [cat, potted plant, 猫]\n"


def flat_yolo(root, labels):
    write_yolo(root / "images", root / "labels", labels)
    return write(root / "classes.txt", "\n".join(CLASSES))


def test_one_line_says_what_was_read(cli, checkpoint, tmp_path):
    for split, labels in (("train", TRAIN), ("valid", VAL)):
        write_coco(tmp_path / split, labels)
    line = f"Read {tmp_path} as COCO, the split val: valid/_annotations.coco.json. It also has train.\n"
    assert cli("eval", "--data", tmp_path, "--model", checkpoint)[2].startswith(line)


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
