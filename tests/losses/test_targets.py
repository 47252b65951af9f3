import pytest
import torch
from torch.testing import assert_close
from transformers import BatchFeature

import accel_detr
from accel_detr import pad_targets
from accel_detr.losses.targets import unpad_targets
from tests.support.tiny import model_pair, padded_batch, random_labels


@pytest.mark.parametrize(("most", "size"), [(0, 8), (8, 8), (9, 16), (100, 128), (129, 256), (300, 384)])
def test_every_box_is_kept_in_the_smallest_bucket(most, size):
    labels = [{key: label[key] for key in ("class_labels", "boxes")} for label in random_labels((most, 0), size=(1, 1))]
    padded = pad_targets(labels)
    assert padded["boxes"].shape == (2, size, 4)
    assert_close(unpad_targets(padded), labels, rtol=0, atol=0)


def test_labels_as_people_make_them():
    labels = [
        {"class_labels": [], "boxes": []},
        {"class_labels": [1], "boxes": [[0.5, 0.5, 0.25, 0.125]]},
        BatchFeature({"class_labels": torch.tensor([2]).int(), "boxes": torch.full((1, 4), 0.25).half(), "area": 1}),
        {"class_labels": torch.tensor([3]).numpy(), "boxes": torch.full((1, 4), 0.75).double().numpy()},
    ]
    padded = pad_targets(labels)
    assert padded["counts"].tolist() == [0, 1, 1, 1]
    assert padded["class_labels"][:, 0].tolist() == [0, 1, 2, 3]
    assert padded["boxes"][:, 0, 3].tolist() == [0, 0.125, 0.25, 0.75]


@pytest.mark.parametrize("already_padded", [False, True])
@pytest.mark.parametrize(
    ("key", "index", "value", "message"),
    [
        ("class_labels", (), 5, r"Box 2 of image 1 \(class 5, .*0 to 4"),
        ("class_labels", (), -1, r"Box 2 of image 1 \(class -1"),
        ("boxes", (3,), -0.25, r"Box 2 of image 1 .*-0.25\]\).*negative"),
        ("boxes", (0,), torch.nan, r"Box 2 of image 1 .*\[nan, .*finite"),
        ("boxes", (2,), torch.inf, "Box 2 of image 1 .*finite"),
    ],
)
def test_a_bad_box_is_named_by_the_model(already_padded, key, index, value, message):
    _, model = model_pair()
    labels = random_labels((1, 3))
    if already_padded:
        labels = pad_targets(labels)
        labels[key][(1, 2, *index)] = value
    else:
        labels[1][key][(2, *index)] = value
    with pytest.raises(accel_detr.AccelDetrError, match=message):
        model(**padded_batch(model), labels=labels)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([], "one dict for each image"),
        ([{"boxes": []}], "image 0 must be a dict with 'class_labels'"),
        ([{"class_labels": [1, 2], "boxes": [[0.5] * 4]}], r"shape \[2\] and boxes of shape \[1, 4\]"),
        ([{"class_labels": [1.5], "boxes": [[0.5] * 4]}], "Make them integers"),
        ({"class_labels": torch.ones(1), "boxes": torch.ones(1, 4)}, "Padded labels need"),
        (pad_targets(random_labels()) | {"counts": torch.tensor([1, 9])}, "Image 1 has a count of 9"),
        (pad_targets(random_labels()) | {"counts": torch.tensor([1])}, r"counts \[B\]"),
    ],
)
def test_malformed_labels_are_explained(labels, message):
    _, model = model_pair()
    with pytest.raises(accel_detr.AccelDetrError, match=message):
        model(**padded_batch(model), labels=labels)


def test_boxes_that_cannot_all_be_matched_are_reported():
    _, model = model_pair()
    with pytest.warns(UserWarning, match="more boxes than the model's 12 queries"):
        assert model(**padded_batch(model), labels=random_labels((13, 1))).loss.isfinite()


def test_boxes_in_pixels_are_reported():
    with pytest.warns(UserWarning, match="look like pixels"):
        pad_targets([{"class_labels": [1], "boxes": [[320, 240, 50, 80]]}])
