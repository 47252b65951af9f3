from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import accel_detr
from accel_detr import Detections, Detector
from accel_detr.detection.runner import Runner
from accel_detr.detection.tiles import detect_in_tiles, regions_of, views_around
from accel_detr.errors import InputError
from tests.support.labels import random_labels, write_coco
from tests.support.photos import photo


def by_colour(pictures):
    """A faultless detector of boxes, each of a grey of its own. In a large picture it misses the small ones."""
    for picture in pictures:
        pixels = np.asarray(picture)[..., 0]
        places = (np.nonzero(pixels == grey) for grey in np.unique(pixels) if grey)
        boxes = np.array([[x.min(), y.min(), x.max() + 1, y.max() + 1] for y, x in places], np.float32).reshape(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).max(1) > max(picture.size) / 15]
        count = len(boxes)
        yield Detections(None, *picture.size, boxes, np.full(count, 0.9, "f"), np.zeros(count, int), ["box"] * count)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_picture_and_overlap(seed):
    draw = np.random.default_rng(seed)
    size, tile = tuple(draw.integers(1, 900, 2).tolist()), int(draw.integers(64, 400))
    *tiles, whole = regions_of(size, tile)
    assert whole == (0, 0, *size)
    assert bool(tiles) == (max(size) > tile)
    for axis in range(2 if tiles else 0):
        starts, ends = np.array(sorted({(one[axis], one[axis + 2]) for one in tiles})).T
        assert (starts[0], ends[-1], set(ends - starts)) == (0, size[axis], {min(tile, size[axis])})
        assert (ends[:-1] - starts[1:] >= tile / 5 - 1).all()


@pytest.mark.parametrize("seed", range(30))
def test_each_object_is_found_once_and_whole(seed):
    """Small ones, ones on seams and corners, and ones larger than a tile, all of one class and close together."""
    draw, pixels, boxes = np.random.default_rng(seed), np.zeros((400, 500), np.uint8), []
    for side in [220, 120, *[60] * 5, *[30] * 30]:
        (width, height), (left, top) = draw.integers(side // 2, side, 2), draw.integers(0, [500 - side, 400 - side])
        if not pixels[top : top + height, left : left + width].any():
            boxes.append([left, top, left + width, top + height])
            pixels[top : top + height, left : left + width] = len(boxes)
    (result,) = detect_in_tiles([Image.fromarray(pixels)], 100, by_colour)
    assert sorted(result[result.scores > 0.5].boxes.tolist()) == sorted(boxes)


def test_an_object_that_every_tile_cuts_gets_a_view_of_its_own():
    """This detector's boxes are off by a share of its view, so only a close one of the whole object is near enough."""
    pixels, views = np.zeros((1000, 1000), np.uint8), []
    pixels[130:270, 130:270] = 1

    def coarsely(pictures):
        for found in by_colour(pictures):
            views.append(found.width)
            yield replace(found, boxes=found.boxes + np.array([1, 1, -1, -1], "f") * found.width / 100)

    (result,) = detect_in_tiles([Image.fromarray(pixels)], 200, coarsely)
    assert views[-2:] == [1000, 200]
    np.testing.assert_allclose(result.boxes, [[130, 130, 270, 270]], atol=2.01)


@pytest.mark.parametrize("seed", range(10))
def test_views_around_objects_lie_in_the_picture_and_hold_them(seed):
    draw = np.random.default_rng(seed)
    size = tuple(draw.integers(50, 900, 2).tolist())
    boxes = np.sort(draw.uniform(0, size, (30, 2, 2)), 1).reshape(-1, 4)
    assert len(views_around(boxes, size, 100, 3)) <= 3
    views = np.array(views_around(boxes, size, 100, 30))
    assert (views >= 0).all()
    assert (views[:, 2:] <= size).all()
    for box in boxes[(boxes[:, 2:] - boxes[:, :2]).max(1) < max(size) / 3]:
        assert ((views[:, :2] <= box[:2]) & (views[:, 2:] >= box[2:])).all(1).any()


def test_tiles_share_batches_and_a_jpeg_keeps_its_size(checkpoint, tmp_path, monkeypatch):
    photo(1000, 500).save(path := tmp_path / "large.jpg")
    submit, batches = Runner.submit, []
    monkeypatch.setattr(Runner, "submit", lambda self, items, size: batches.append(items) or submit(self, items, size))
    detector = Detector.from_pretrained(checkpoint, tile=300, size=96, batch_size=4, threshold=0)
    result, missing = detector([path, tmp_path / "absent.jpg"], errors="record")
    seen = [[(item.result.width, item.result.height, item.size[1]) for item in batch] for batch in batches[:3]]
    assert seen == [[(300, 300, 96)] * 4] * 2 + [[(1000, 500, 96)]]
    assert (result.image, result.draw().size, "absent.jpg" in missing.error) == (str(path), (1000, 500), True)
    assert (np.diff(result.scores) <= 0).all()


def test_a_picture_within_one_tile_is_left_alone(checkpoint):
    plain, tiled = (Detector.from_pretrained(checkpoint, tile=tile, threshold=0.1)(photo()) for tile in (None, 96))
    assert len(plain)
    assert tiled.to_dict() == plain.to_dict()


def test_too_many_tiles_are_refused():
    with pytest.raises(InputError, match=r"10,000 tiles.*Raise --tile"):
        regions_of((9000, 9000), 64)


def test_eval_says_when_it_cuts_detections_off(checkpoint, tmp_path):
    labels = {stem: ((200, 200), objects) for stem, (_, objects) in random_labels().items()}
    file, detector = write_coco(tmp_path, labels), Detector.from_pretrained(checkpoint, tile=64)
    detector.model.class_labels_classifier.bias.data[detector.model.config.label2id["cat"]] += 100
    with pytest.warns(UserWarning, match="tiles found more than the 11 detections.*--max-detections"):
        accel_detr.evaluate(detector, file, max_detections=11)
