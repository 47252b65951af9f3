import random

import numpy as np
import pytest
from PIL import Image
from transformers.image_transforms import get_size_with_aspect_ratio

from accel_detr.media.resizing import Sizing, resize

DETR = Sizing("edges", 800, 1333, buckets=True)


def random_sizes(count=3000):
    draw = random.Random(0)
    return [(round(2 ** draw.uniform(0, 14)), round(2 ** draw.uniform(0, 14))) for _ in range(count)]


def test_sizes_are_those_of_transformers_but_never_a_sliver():
    for width, height in [*random_sizes(), (800, 1333), (1400, 800), (640, 480)]:
        expected = get_size_with_aspect_ratio((height, width), 800, 1333)[::-1]
        assert DETR.resized((width, height)) == tuple(min(max(side, 64), 1333) for side in expected)


def test_detr_has_ten_canvases():
    canvases = {DETR.canvas(DETR.resized(size)) for size in random_sizes()}
    assert {tuple(sorted(canvas)) for canvas in canvases} == {(800, side) for side in (896, 1024, 1152, 1280, 1344)}
    assert len(canvases) == 10


@pytest.mark.parametrize("rule", [("edges", 800, 1333), ("edges", 70, 70), ("within", 640, 480), ("exactly", 640, 640)])
@pytest.mark.parametrize("pads", [True, False])
@pytest.mark.parametrize("side", [None, 200])
def test_every_rule_has_few_canvases_that_hold_their_pictures(rule, pads, side):
    sizing = Sizing(*rule, pads=pads, multiple=1 if pads else 32, buckets=True)
    sizing, canvases = sizing.with_shorter_side(side) if side else sizing, set()
    for size in random_sizes():
        resized = sizing.resized(size)
        canvases.add(canvas := sizing.canvas(resized))
        assert (np.array(canvas) >= resized).all()
        assert pads or (canvas == resized and not (np.array(canvas) % 32).any())
    assert len(canvases) <= 12


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("size", [(31, 17), (200, 90), (97, 61), (97, 5)])
def test_resizing_follows_pillow(resample, size):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(61, 97, 3), dtype=np.uint8))
    assert np.abs(resize(noise, size, resample).numpy() - np.array(noise.resize(size, resample), int)).max() <= 2
