"""Small pictures, checkpoints and labelled sets, made on the spot."""

import json
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from tests.support.tiny import stock_model

NAMES = ["cat", "couch", "=SUM(A1)", "potted plant", "猫"]
SMALL = {"shortest_edge": 64, "longest_edge": 128}


def photo(width=96, height=64, seed=0):
    """Smooth, so that JPEG and resizing change it little, and without symmetry."""
    coarse = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def named_model(case="detr-native"):
    model = stock_model(case, shallow=True)
    model.config.id2label = dict(enumerate(NAMES))
    model.config.label2id = {name: number for number, name in enumerate(NAMES)}
    return model


def save_checkpoint(folder, case="detr-native"):
    named_model(case).save_pretrained(folder)
    transformers.DetrImageProcessor(size=SMALL).save_pretrained(folder)
    return folder


def save_photos(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{index:03}.png" for index in range(count)]
    for index, path in enumerate(paths):
        photo(*[(96, 64), (60, 90), (120, 50)][index % 3], seed=index).save(path)
    return paths


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def records(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def contents(folder):
    """Of all files but the hidden ones."""
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
