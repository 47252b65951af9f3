"""Writes the cut-off `train` folder beside this file, for the installed major version of transformers.

Copy it to the same place in a checkout of 19328ee, and there run:

    PYTHONPATH=src python -m tests.released.make_train_run
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import transformers
from safetensors.torch import save_file

import accel_detr
from accel_detr.training.run_folder import RunFolder
from tests.support import tiny
from tests.support.shapes import weights, write_dataset

FOLDER = Path(__file__).parent / f"train-run-transformers{5 if tiny.V5 else 4}"
OPTIONS = {"epochs": 2, "batch_size": 2, "save_every": 3, "classes": ["blue"], "size": 96, "progress": False}


def write_data():
    return write_dataset(Path("data"), sizes=((96, 64), (64, 80)))


def main():
    sizes = {"embedding_size": 2, "hidden_sizes": [2, 4], "depths": [1, 1], "layer_type": "basic", "out_indices": [2]}
    narrow = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "auxiliary_loss": False}
    settings = tiny.transformer(**tiny.native_backbone("resnet", **sizes), **narrow, num_labels=1, id2label={0: "blue"})
    tiny.random_model(tiny.family_config("detr", **settings)).save_pretrained("model")
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained("model")
    data = write_data()
    accel_detr.train("model", data, "unbroken", **OPTIONS)

    def commit_and_stop(folder, step, commit=RunFolder.commit):
        commit(folder, step)
        raise KeyboardInterrupt

    RunFolder.commit = commit_and_stop
    with contextlib.suppress(KeyboardInterrupt):
        accel_detr.train("model", data, "cut", **OPTIONS)
    shutil.rmtree(FOLDER, ignore_errors=True)
    shutil.copytree("cut", FOLDER / "cut", ignore=shutil.ignore_patterns(".*", "*.png", "training_args.bin"))
    save_file(weights("unbroken/last"), FOLDER / "unbroken.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
