import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from accel_detr.errors import InputError
from accel_detr.labels.coco import read_coco
from accel_detr.labels.text_files import MAX_BYTES
from accel_detr.media.images import load_image
from tests.support.photos import photo, write_json


@pytest.fixture
def document(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("sub/é 1.png", "b.png"):
        photo().save(tmp_path / name)
    return {
        "categories": [{"id": 3, "name": "cat"}, {"id": 90, "name": "dog"}],
        "images": [{"id": 1, "file_name": "sub/é 1.png", "width": 96, "height": 64}, {"id": 2, "file_name": "b.png"}],
        "annotations": [{"id": 0, "image_id": 1, "category_id": 90, "bbox": [10, 20, 30, 40]}],
    }


def boxes(dataset):
    return [[(dataset.classes[n.category], n.box, n.area, n.is_crowd) for n in i.annotations] for i in dataset.images]


@pytest.mark.parametrize(
    ("section", "change"),
    [
        ("images", {}),
        ("images", {"id": "1", "width": "96", "height": 64.0}),
        ("images", {"file_name": "C:\\Users\\me\\sub\\é 1.png", "width": None}),
        ("images", {"file_name": "/data/upload/sub/%C3%A9%201.png"}),
        ("images", {"file_name": "sub/e\u0301 1.png"}),
        ("images", {"file_name": None, "coco_url": "http://example.com/sub/é 1.png"}),
        ("annotations", {"image_id": 1.0, "category_id": "90", "iscrowd": "0", "area": None, "id": "x"}),
        ("annotations", {"bbox": ["10", "20.0", 30, 40], "area": 0, "iscrowd": False}),
        ("annotations", {"bbox": [], "segmentation": [[10, 20, 40, 25], [15, 60]]}),
        ("annotations", {"attributes": {"rotation": "left"}, "ignore": 0, "score": float("nan")}),
        ("images", {"image_id": 1, "category_id": 3}),
        ("annotations", {"area": 1200 * 255}),
        ("categories", {"name": "dog"}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_tools_export_them(tmp_path, document, section, change, encoding):
    document[section][0] |= change
    (tmp_path / "labels.json").write_text(json.dumps(document, ensure_ascii=False), encoding)
    assert boxes(read_coco(tmp_path / "labels.json")) == [[("dog", (10, 20, 40, 60), 1200, False)], []]


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[0\] \(id 0\): its bbox is \[1, 2, 3\]"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "negative width"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "not a finite number"),
        ("annotations", {"bbox": [1, 2, 10**400, 4]}, "not a finite number"),
        ("annotations", {"bbox": [1e308, 0, 1e308, 5]}, "is infinite"),
        ("annotations", {"bbox": [5000, 5000, 30, 30]}, "lies off its image of 96x64"),
        ("annotations", {"bbox": [0, 0, 1e6, 1e6]}, "far larger than its image"),
        ("annotations", {"area": 1e11}, "area of 1e.11 is far larger"),
        ("annotations", {"bbox": [1] * 200_000}, r"is \[1, 1, 1, 1, 1, 1, \.\.\.\], and"),
        ("images", {"width": 1e-200, "height": 1e200}, "which no picture is"),
        ("images", {"file_name": "\x1b[2J\n.png"}, r"\\x1b\[2J\\n\.png is not in"),
        ("annotations", {"image_id": 7}, "no image has the id 7"),
        ("annotations", {"category_id": None}, "it has no category_id"),
        ("annotations", {"category_id": 4}, "no category has the id 4"),
        ("images", {"file_name": "gone.png"}, r"images\[0\] \(id 1\): gone.png is not in the image folder"),
        ("images", {"file_name": "labels.json"}, "is not an image"),
        ("images", {"file_name": "other/b.png"}, "both lead to"),
        ("images", {"file_name": "sub/b.png"}, "sub/b.png is not in the image folder"),
        ("images", {"id": 2}, "the same id"),
        ("images", {"width": 64, "height": 96}, "stated to be 64x96"),
        ("categories", {"name": " "}, "it has no name"),
    ],
)
def test_a_broken_entry_is_named_or_left_out(tmp_path, document, section, change, message):
    document[section][0] |= change
    file, faults = write_json(tmp_path / "labels.json", document), []
    with pytest.raises(InputError, match=message):
        read_coco(file)
    assert read_coco(file, on_fault=faults.append).images
    assert faults


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON.*line 1"),
        ("[]", "no list of 'images'"),
        ("", "JSON"),
        pytest.param("[" * 10**6, "nested too deeply", id="deep"),
        pytest.param("1" * 5000, "not valid JSON", id="long"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_coco(tmp_path / "labels.json")


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_boxes_drawn_on_the_stored_or_a_scaled_picture_land_on_the_object(tmp_path, document, orientation):
    exif, picture = Image.Exif(), Image.new("L", (96, 64))
    exif[0x0112] = orientation
    picture.paste(255, (5, 10, 20, 30))
    picture.save(tmp_path / "sub/é 1.png", exif=exif)
    document["images"][0] |= {"width": 192, "height": 128}
    document["annotations"][0]["area"] = 800
    dataset = read_coco(write_json(tmp_path / "labels.json", document))
    (note,) = dataset.images[0].annotations
    np.testing.assert_allclose([*note.box, note.area], [*load_image(dataset.images[0].path).getbbox(), 200])
    assert len(dataset.adjustments) == 1


def test_boxes_in_fractions_are_refused(tmp_path, document):
    document["annotations"][0]["bbox"] = [0.1, 0.2, 0.5, 0.5]
    with pytest.raises(InputError, match="in pixels, not fractions"):
        read_coco(write_json(tmp_path / "labels.json", document))


@pytest.mark.parametrize("degrees", [90, -30, 45.0, 200])
def test_a_turned_box_becomes_the_one_that_encloses_it(tmp_path, document, degrees):
    document["annotations"][0] |= {"bbox": [30, 22, 36, 20], "attributes": {"rotation": degrees}, "segmentation": []}
    picture = Image.new("L", (960, 640))
    picture.paste(255, (300, 220, 660, 420))
    dataset = read_coco(write_json(tmp_path / "labels.json", document))
    expected = np.array(picture.rotate(-degrees).getbbox()) / 10
    np.testing.assert_allclose(dataset.images[0].annotations[0].box, expected, atol=0.2)


@pytest.mark.parametrize(
    ("is_from_cvat", "crowds", "counts", "remark"),
    [
        (True, "auto", True, "--crowds regions"),
        (True, "regions", False, None),
        (False, "auto", False, "--crowds objects"),
        (False, "objects", True, None),
    ],
)
def test_cvats_brush_masks_are_objects(tmp_path, document, is_from_cvat, crowds, counts, remark):
    document["annotations"][0] |= {"iscrowd": 1, "segmentation": {"counts": [9, 9], "size": [64, 96]}}
    document["annotations"][0] |= {"attributes": {"occluded": False}} if is_from_cvat else {}
    dataset = read_coco(write_json(tmp_path / "labels.json", document), crowds=crowds)
    assert dataset.images[0].annotations[0].counts == counts
    assert [remark in line for line in dataset.remarks] == [True] * bool(remark)


def test_the_ignore_flag_and_incomplete_labels(tmp_path, document):
    document["annotations"].append(document["annotations"][0] | {"category_id": 3, "ignore": 1})
    document["images"][0] |= {"neg_category_ids": [], "not_exhaustive_category_ids": [90]}
    document["images"][1] |= {"neg_category_ids": [90], "not_exhaustive_category_ids": []}
    dataset = read_coco(write_json(tmp_path / "labels.json", document))
    assert (dataset.box_counts(), [image.complete for image in dataset.images]) == ({1: 1}, [{0}, {1}])
    assert "incomplete" in dataset.remarks[0]
    assert [image.complete for image in dataset.regrouped({1: "dog"}, ["dog"]).images] == [set(), {0}]
    assert [image.complete for image in dataset.regrouped({0: "pet", 1: "pet"}, ["pet"]).images] == [set(), set()]


UNDER_A_CAP = """
import resource, sys
from accel_detr.labels.coco import read_coco
used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmData")) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + int(sys.argv[2]),) * 2)
try:
    print(read_coco(sys.argv[1]).box_counts())
except ValueError as error:
    print(error)
"""


def test_size_is_within_three_times_the_files_and_past_the_limits_refused(tmp_path, document):
    def read(file, room):
        return subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, file, str(room)], text=True)

    document["annotations"][0]["segmentation"] = [[123.45] * 56]  # as long as COCO's
    document["categories"].append({"id": 5, "name": "crème"})
    text = json.dumps(document | {"annotations": document["annotations"] * 60_000}, ensure_ascii=False)
    (file := tmp_path / "labels.json").write_text(text, "utf-8")
    assert "{1: 60000}" in read(file, 3 * len(text))
    assert "does not fit in memory" in read(file, len(text))
    os.truncate(file, MAX_BYTES + 1)
    assert "larger than 8 GB" in read(file, 2**23)
