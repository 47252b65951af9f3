"""Writes the pickled models and the cut-off `detect` run beside this file, for this major version of transformers.

Copy it to the same place in a checkout of 19328ee, and there run:

    PYTHONPATH=src python -m tests.released.make_stored_files
"""

import lzma
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers

import accel_detr
from accel_detr.cli.main import main
from tests.support import tiny
from tests.support.photos import SMALL, save_photos

FOLDER = Path(__file__).parent / f"stored-transformers{5 if tiny.V5 else 4}"
DETECT = ["detect", "photos", "--model", "model", "--threshold", "0.1", "--quiet"]


def some_pixels():
    return torch.arange(3 * 64 * 96).sin().view(1, 3, 64, 96)


def _narrow(family, backbone, **settings):
    sizes = {"embedding_size": 2, "hidden_sizes": [2, 4], "depths": [1, 1], "layer_type": "basic", "out_indices": [2]}
    narrow = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "num_queries": 3}
    backbone = tiny.native_backbone(backbone, **sizes)
    return tiny.random_model(tiny.family_config(family, **tiny.transformer(**backbone, **narrow | settings)))


def write_pickles():
    deformable = _narrow(
        "deformable_detr", "resnet", num_feature_levels=1, d_model=32, decoder_layers=1, tie_word_embeddings=False
    )
    with mock.patch.object(accel_detr.Backend, "supports", return_value=True):
        models = {
            "detr": accel_detr.optimize(_narrow("detr", "resnet"), "cpu"),
            "deformable": accel_detr.optimize(deformable, "cpu"),
            "detr-bf16": accel_detr.optimize(_narrow("detr", "resnet"), "reference", "bf16"),
        }
    for name, model in models.items():
        with torch.no_grad():
            outputs = model(some_pixels())
        stored = {"model": model, "logits": outputs.logits, "replaced": accel_detr.explain(model).replaced}
        (FOLDER / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(stored)))


def write_journal():
    _narrow("detr", "resnet").save_pretrained("model")
    transformers.DetrImageProcessor(size=SMALL).save_pretrained("model")
    save_photos(Path("photos"), 4)
    with mock.patch("os.getcwd", return_value="/photographs"):  # the settings name the working folder
        main([*DETECT, "-o", "out.jsonl"])
    whole = Path("out.jsonl").read_bytes()
    shutil.copytree("model", FOLDER / "model")
    shutil.copy(".out.jsonl.settings", FOLDER)
    (FOLDER / "unbroken.jsonl").write_bytes(whole)
    (FOLDER / "out.jsonl").write_bytes(whole[: whole.index(b"002.png") + 40])


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_pickles()
        write_journal()
