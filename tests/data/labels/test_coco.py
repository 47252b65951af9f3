import json

import numpy as np
import pytest
from PIL import Image

from accel_detr.data.images import load_image
from accel_detr.data.labels.coco import read_coco
from accel_detr.errors import InputError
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
        ("categories", {"name": "dog"}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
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
    ("text", "message"), [("{", "not valid JSON.*line 1"), ("[]", "no list of 'images'"), ("", "JSON")]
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
