"""Writes a pickled `Detector` that has been used, with its result, for this major version of transformers.

Copy it and make_stored_files.py to the same place in a checkout of 19328ee or c0f9772, and there run:

    PYTHONPATH=src python -m tests.released.make_pickled_detector COMMIT
"""

import lzma
import pickle
import sys
from pathlib import Path

import numpy as np
import transformers

import accel_detr
from tests.released.make_stored_files import _narrow

PIXELS = np.arange(48 * 64 * 3, dtype=np.uint8).reshape(48, 64, 3)


def file_of(commit):
    return Path(__file__).with_name(f"detector-{commit}-transformers{transformers.__version__[0]}.pickle.xz")


if __name__ == "__main__":
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    detector = accel_detr.Detector(_narrow("detr", "resnet"), processor, threshold=0)
    stored = {"boxes": detector(PIXELS).boxes.tolist(), "detector": detector}
    file_of(sys.argv[1]).write_bytes(lzma.compress(pickle.dumps(stored)))
