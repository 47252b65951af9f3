"""Times COCO's metrics against pycocotools, on made-up labels and detections.

python -m benchmarks.scoring [--images 5000] [--classes 80] [--detections 100]
"""

import argparse
import contextlib
import io
import statistics
import time
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from accel_detr.evaluation.coco_metrics import Tally
from accel_detr.labels.dataset import Annotation, LabelledImage, LabelledSet


def random_set(
    images: int, classes: int, detections: int, seed: int, grid: float = 0.01, special: float = 0.01
) -> tuple[LabelledSet, list[np.ndarray]]:
    """Seven boxes an image, as in COCO, and half of the detections near one. `special` are crowds or ignored."""
    draw, dataset, found = np.random.default_rng(seed), LabelledSet([str(c) for c in range(classes)], [], []), []

    def boxes(count: int) -> np.ndarray:
        return np.column_stack([draw.uniform(0, 200, (count, 2)), np.exp(draw.uniform(2.5, 5.5, (count, 2)))])

    def corners(rows: np.ndarray) -> np.ndarray:
        rows = (rows / grid).round() * grid
        return np.column_stack([rows[:, :2], rows[:, :2] + rows[:, 2:]]).astype(np.float32)

    for _ in range(images):
        labels = boxes(count := int(draw.integers(15)))
        labels[1::3] = labels[:-1:3] * draw.uniform(0.9, 1.1, labels[1::3].shape)  # rivals for one detection
        kinds = np.repeat(draw.integers(classes, size=count), 2)[:count]
        notes = [
            Annotation(
                "", int(kind), tuple(box), (box[2] - box[0]) * (box[3] - box[1]), *(draw.random(2) < special).tolist()
            )
            for kind, box in zip(kinds, corners(labels).tolist(), strict=True)
        ]
        dataset.images.append(LabelledImage("", (640, 480), notes))
        guesses, guessed = boxes(detections), draw.integers(classes, size=detections)
        near = draw.integers(max(1, count), size=detections // 2 if count else 0)
        guesses[: len(near)], guessed[: len(near)] = (
            labels[near] * draw.uniform(0.85, 1.15, (len(near), 4)),
            kinds[near],
        )
        scores = draw.random(detections).round(1 if grid > 1 else 6)
        found.append(np.column_stack([corners(guesses), scores, guessed]).astype(np.float32))
    return dataset, found


def pycocotools_metrics(dataset: LabelledSet, found: list[np.ndarray], most: int = 100) -> tuple[list[Any], list[Any]]:
    """The twelve metrics, and each class's AP. It has no flag for an ignored box, but ignores one of a vast area."""

    def index(entries: list[tuple[Any, ...]]) -> Any:
        notes = [
            {"id": n, "image_id": image, "category_id": kind, "bbox": [x, y, right - x, bottom - y]}
            | {"area": (right - x) * (bottom - y), "iscrowd": 0, **more}
            for n, (image, kind, (x, y, right, bottom), more) in enumerate(entries, 1)
        ]
        coco, ids = COCO(), {"images": len(found), "categories": len(dataset.classes)}
        coco.dataset = {"annotations": notes} | {key: [{"id": i} for i in range(count)] for key, count in ids.items()}
        coco.createIndex()
        return coco

    truth = [
        (place, note.category, note.box, {"area": 1e11 if note.is_ignored else note.area, "iscrowd": note.is_crowd})
        for place, image in enumerate(dataset.images)
        for note in image.annotations
    ]
    results = [(place, int(r[5]), r[:4], {"score": r[4]}) for place, rows in enumerate(found) for r in rows.tolist()]
    evaluator = COCOeval(index(truth), index(results), "bbox")
    evaluator.params.maxDets = [1, 10, most]
    for step in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        step()
    curves = evaluator.eval["precision"][..., 0, -1]
    overall = curves[curves > -1].mean() if (curves > -1).any() else -1  # its own first figure is for 100 only
    figures = [overall, *evaluator.stats[1:]], curves.mean((0, 1))
    return tuple([None if value < 0 else float(value) for value in part] for part in figures)  # type: ignore[return-value]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"images": 5000, "classes": 80, "detections": 100, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    inputs = random_set(options.images, options.classes, options.detections, seed=0)
    sides: dict[str, Any] = {
        "ours": lambda: list(Tally.of(*inputs).metrics()[0].values()),
        "pycocotools": lambda: pycocotools_metrics(*inputs)[0],
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    metrics = {}
    for name in [*sides] * options.runs:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            metrics[name] = sides[name]()
        seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.1f} s")
    print(f"Largest difference: {np.abs(np.subtract(*metrics.values())).max():.1e}")


if __name__ == "__main__":
    main()
