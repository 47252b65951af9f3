"""COCO's box metrics, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_detr.data.labels.dataset import LabelledSet

#: None where the set has no box that counts.
Metrics = dict[str, float | None]
NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def coco_metrics(dataset: LabelledSet, found: Sequence[np.ndarray]) -> tuple[Metrics, list[Metrics]]:
    """Overall, and for each class. `found` has [N,6] for each image: corners, score and class."""
    from pycocotools.cocoeval import COCOeval

    classes = list(range(len(dataset.classes)))
    truth = [
        _entry(image, note.category, note.box) | {"area": note.area, "iscrowd": int(note.is_crowd)}
        for image, labelled in enumerate(dataset.images)
        for note in labelled.annotations
    ]
    results = [
        _entry(image, int(row[5]), row[:4]) | {"score": row[4]}
        for image, rows in enumerate(found)
        for row in rows.tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(_index(truth, len(found), classes), _index(results, len(found), classes), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    precision = evaluator.eval["precision"][..., 0, -1]  # [IoU, recall, class], for all areas and 100 boxes
    per_class = [
        {"AP": _defined(curves.mean()), "AP50": _defined(curves[0].mean()), "AP75": _defined(curves[5].mean())}
        for curves in np.moveaxis(precision, -1, 0)
    ]
    return dict(zip(NAMES, map(_defined, evaluator.stats), strict=True)), per_class


def _defined(value: Any) -> float | None:
    return None if value < 0 else float(value)


def _entry(image: int, category: int, box: Sequence[float]) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    return {
        "image_id": image,
        "category_id": category,
        "bbox": [*box[:2], width, height],
        "area": width * height,
        "iscrowd": 0,
    }


def _index(entries: list[dict[str, Any]], images: int, classes: list[int]) -> Any:
    from pycocotools.coco import COCO

    for number, entry in enumerate(entries, 1):  # from 1: pycocotools takes a match with id 0 for none
        entry["id"] = number
    index = COCO()
    index.dataset = {
        "images": [{"id": i} for i in range(images)],
        "categories": [{"id": c} for c in classes],
        "annotations": entries,
    }
    index.createIndex()
    return index
