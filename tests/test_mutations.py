"""Seeded damage to pictures and annotation files. --exhaustive tries a hundred times as many."""

import copy
import io
import json
import random
import warnings

import numpy as np
import pytest
from PIL import Image

from accel_detr import Detector, evaluate
from accel_detr.errors import InputError
from accel_detr.labels.formats import training_splits
from accel_detr.training.data_check import check_data
from tests.support.photos import photo, records, write_json
from tests.support.shapes import save_model, write_split

SEEDS = pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 100))])
JUNK = [None, True, "", "x", "\0\n\ud800", "../" * 3000, -1, 0, 0.5, 1e-200, 1e11, 1e308, 10**400, float("nan"), [], {}]
JUNK += [
    [[]],
    [None] * 4,
    [1e308] * 4,
    [0] * 4,
    ["1"] * 4,
    [[1, "x"]],
    {"counts": 1},
    {"image_id": 1, "category_id": 5},
]


def specimens():
    picture, exif = photo(48, 32), Image.Exif()
    exif[0x0112] = 6
    deep, floats = (Image.fromarray(np.asarray(picture)[..., 0].astype(kind) * 9) for kind in (np.uint16, np.float32))
    ways = [(picture, kind, {}) for kind in ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "JPEG2000")]
    ways += [(picture, kind, {"exif": exif}) for kind in ("PNG", "JPEG", "WEBP", "TIFF")]
    ways += [(picture, "JPEG", {"progressive": True}), (picture, "TIFF", {"compression": "tiff_lzw"})]
    ways += [
        (picture.quantize(), "PNG", {"transparency": 3}),
        (deep, "PNG", {}),
        (deep, "TIFF", {}),
        (floats, "TIFF", {}),
    ]
    for image, kind, options in ways:
        image.save(file := io.BytesIO(), kind, **options)
        yield file.getvalue()


def damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        place = draw.randrange(min(len(data), draw.choice([40, 200, len(data)])))
        data[place : place + draw.choice([1, 1, 1, 1, 0, 8])] = draw.randbytes(draw.choice([1, 1, 1, 1, 0]))
    return bytes(data[: draw.randrange(len(data))] if draw.random() < 0.1 else data)


def pillow_reads(path):
    try:
        with Image.open(path) as image:
            image.load()
    except Image.DecompressionBombError:
        return True  # our limit is higher, on purpose
    except Exception:
        return False
    return True


@SEEDS
def test_pictures(seed, cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("accel_detr.media.images.MAX_PIXELS", 10**6)  # a damaged header can claim gigabytes
    draw, document = random.Random(seed), write_split(tmp_path / "data", 4)
    for number, data in enumerate(list(specimens()) * 10, 4):
        (tmp_path / f"data/{number}.png").write_bytes(damaged(data, draw))
        document["images"].append({"id": number, "file_name": f"{number}.png"})
    labels = write_json(tmp_path / "data/_annotations.coco.json", document)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert cli("detect", tmp_path / "data", "--model", checkpoint, "-o", tmp_path / "out.jsonl")[0] == 3
        lines = records(tmp_path / "out.jsonl")
        accepted = {line["image"] for line in lines if "error" not in line}
        assert (len(lines), 20 < len(accepted) < 160) == (184, True)
        assert all(line["image"] in line["error"] for line in lines if "error" in line)
        assert [path for path in accepted if not pillow_reads(path)] == []
        checked = check_data([training_splits(labels)], None, queries=12, old_seed=0)
        assert {image.path for image in checked.train.images + checked.validation.images} == accepted
        code, _, messages = cli("eval", "--annotations", labels, "--model", checkpoint, "--map", "red=cat", "--quiet")
        assert (code, messages.splitlines()[-1][:6]) == (1, "error:")


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return Detector.from_pretrained(save_model(tmp_path_factory.mktemp("model"), names=("red", "blue")))


def mutated(document, draw):
    document = copy.deepcopy(document)
    for _ in range(draw.randint(1, 2)):
        holder, key = document, draw.choice(list(document))
        while isinstance(inner := holder[key], dict | list) and inner and draw.random() < 0.92:
            holder, key = inner, draw.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if draw.random() < 0.1:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(draw.choice(JUNK))
    data = json.dumps(document).encode()
    return damaged(data, draw) if draw.random() < 0.15 else data


@SEEDS
@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
def test_annotations(seed, detector, tmp_path):
    draw, document, outcomes = random.Random(seed), write_split(tmp_path, 2), []
    document["images"][0] |= {"neg_category_ids": [10], "not_exhaustive_category_ids": [5]}
    document["annotations"][0] |= {"area": 99, "iscrowd": 0, "ignore": 0, "attributes": {"rotation": 10}}
    document["annotations"][1] |= {"bbox": [], "segmentation": [[1, 2, 30, 40, 5, 60]]}
    for _ in range(150):
        (file := tmp_path / "labels.json").write_bytes(mutated(document, draw))
        for job in (lambda f: evaluate(detector, f), lambda f: check_data([training_splits(f)], None, 12)):
            try:
                result = job(file)
                outcomes.append("" if not hasattr(result, "metrics") or 0 <= result.metrics["AP"] <= 1 else None)
            except InputError as error:
                outcomes.append(str(error))
    assert all("\n" not in message and len(message) < 1500 for message in outcomes)
    assert 30 < outcomes.count("") < 270
