"""Times the report of `eval`, on made-up labels and detections over pictures of noise, which JPEG shrinks least.

python -m benchmarks.report FOLDER [--images 5000] [--classes 80] [--detections 300]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from accel_detr.evaluation.coco_matching import judge
from accel_detr.evaluation.coco_metrics import MAX_DETECTIONS, Tally
from accel_detr.evaluation.report.page import FIGURES, PAGE, write_report
from accel_detr.evaluation.result import ClassMatch, Evaluation, Scored
from accel_detr.labels.dataset import LabelledSet
from benchmarks.scoring import random_set


def evaluation_of(dataset: LabelledSet, found: list[np.ndarray]) -> Evaluation:
    match = ClassMatch(dataset, dict(enumerate(dataset.classes)), {})
    rows = [match.rows(own[:, :4], own[:, 4], own[:, 5]) for own in found]
    tally = Tally(match.dataset, MAX_DETECTIONS)
    for image, own in zip(match.dataset.images, rows, strict=True):
        tally.add(judge(image, own, MAX_DETECTIONS))
    return replace(match.evaluation(tally), detections=Scored(match.dataset, rows, MAX_DETECTIONS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in (("images", 5000), ("classes", 80), ("detections", 300)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    picture = options.folder / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)).save(picture)
    dataset, found = random_set(options.images, options.classes, options.detections, seed=0)
    for image in dataset.images:
        image.path = str(picture)
    evaluation, start = evaluation_of(dataset, found), time.perf_counter()
    write_report(evaluation, options.folder, "Made-up detections")
    sizes = (f"{name} has {(options.folder / name).stat().st_size / 1e6:.1f} MB" for name in (PAGE, FIGURES))
    print(f"The report took {time.perf_counter() - start:.1f} s; {' and '.join(sizes)}.")


if __name__ == "__main__":
    main()
