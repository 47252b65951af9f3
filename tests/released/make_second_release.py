"""Writes a cut-off `train` folder of format 2 with its data, and pickled models, for this version of transformers.

Copy it to the same place in a checkout of c0f9772, and there run:

    PYTHONPATH=src python -m tests.released.make_second_release
"""

import contextlib
import lzma
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import accel_detr
from accel_detr.training.run_folder import RunFolder
from tests.released.make_stored_files import _narrow, some_pixels
from tests.support import tiny
from tests.support.photos import SMALL, photo
from tests.support.shapes import weights

FOLDER = Path(__file__).parent / f"second-release-transformers{5 if tiny.V5 else 4}"
DATA = Path(__file__).parent / "second-release-data"
OPTIONS = {"epochs": 2, "batch_size": 2, "save_every": 3, "seed": 3, "progress": False}


def write_data():
    """With lists of splits and a repeated label, which that release passed over, and JPEGs that it decoded small."""
    DATA.mkdir()
    for number in range(9):
        Image.blend(photo(256, 128, number), Image.effect_noise((256, 128), 60).convert("RGB"), 0.2).save(
            DATA / f"{number}.jpg", quality=30
        )
        (DATA / f"{number}.txt").write_text(f"0 0.{number + 1} 0.5 0.2 0.4\n" * (2 if number == 4 else 1))
    (DATA / "obj.names").write_text("blue\n")
    (DATA / "train.txt").write_text("".join(f"{number}.jpg\n" for number in range(6)))
    (DATA / "valid.txt").write_text("".join(f"{number}.jpg\n" for number in range(6, 9)))


def write_run():
    _narrow("detr", "resnet", num_labels=1, id2label={0: "blue"}).save_pretrained("model")
    transformers.DetrImageProcessor(size=SMALL).save_pretrained("model")
    accel_detr.train("model", DATA, "unbroken", **OPTIONS)

    def commit_and_stop(folder, step, commit=RunFolder.commit):
        commit(folder, step)
        raise KeyboardInterrupt

    with mock.patch.object(RunFolder, "commit", commit_and_stop), contextlib.suppress(KeyboardInterrupt):
        accel_detr.train("model", DATA, "cut", **OPTIONS)
    shutil.copytree(
        "cut", FOLDER / "cut", ignore=shutil.ignore_patterns(".*", "*.png", "training_args.bin", "report.*")
    )
    save_file(weights("unbroken/last"), FOLDER / "unbroken.safetensors")


def write_pickles():
    def deformable():
        settings = {"num_feature_levels": 1, "d_model": 32, "decoder_layers": 1, "tie_word_embeddings": False}
        return _narrow("deformable_detr", "resnet", **settings)

    models = {
        "detr": accel_detr.optimize(_narrow("detr", "resnet"), "cpu"),
        "detr-int8": accel_detr.optimize(_narrow("detr", "resnet"), "cpu", "int8"),
        "deformable": accel_detr.optimize(deformable(), "cpu"),
    }
    for name, model in models.items():
        with torch.no_grad():
            logits = model(some_pixels()).logits
        stored = {"model": model, "logits": logits, "replaced": accel_detr.explain(model).replaced}
        (FOLDER / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(stored)))


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    if not DATA.exists():
        write_data()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_run()
        write_pickles()
