"""Measures a detector on a labelled set."""

import copy
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel_detr.data.labels.class_names import ids_named
from accel_detr.data.labels.coco import read_coco
from accel_detr.data.labels.dataset import LabelledSet
from accel_detr.detection.detector import Detector
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.jobs.metrics import Metrics, coco_metrics
from accel_detr.jobs.progress import progress_bar
from accel_detr.jobs.ranks import Ranks


@dataclass(frozen=True)
class Evaluation:
    #: AP, AP50, AP75, APs, APm, APl, AR1, AR10, AR100, ARs, ARm and ARl, over the classes that were mapped.
    metrics: Metrics
    #: The set's class -> AP, AP50, AP75 and its number of boxes.
    per_class: dict[str, Metrics]
    images: int
    #: The set's classes that have boxes but no class in the model, and how many boxes. They are left out.
    unmapped_classes: dict[str, int]
    #: The set's class -> the model's name for it, where that differs.
    renamed_classes: dict[str, str]
    #: The model's median time for an image, without decoding.
    model_ms: float = field(default=0.0, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.metrics,
            **{name: value for name, value in vars(self).items() if name not in ("metrics", "model_ms")},
        }


def evaluate(
    detector: Detector,
    annotations: str | os.PathLike[str] | LabelledSet,
    images: str | os.PathLike[str] | None = None,
    *,
    class_map: Mapping[str, str] | None = None,
    progress: bool = False,
) -> Evaluation:
    """COCO metrics on all of the model's boxes, whatever the detector's threshold and classes.

    Classes are matched by name; `class_map` gives the model's name for those of the set that differ. A model with text
    prompts is asked for the set's classes. Under torchrun the images are shared, and every process gets the result.
    """
    return evaluate_in_turn([detector], annotations, images, class_map=class_map, progress=progress)[0]


def evaluate_in_turn(
    detectors: Sequence[Detector],
    annotations: str | os.PathLike[str] | LabelledSet,
    images: str | os.PathLike[str] | None = None,
    *,
    class_map: Mapping[str, str] | None = None,
    progress: bool = False,
) -> list[Evaluation]:
    """`evaluate` for several forms of one model. They take turns on the images, so that their times compare."""
    dataset = annotations if isinstance(annotations, LabelledSet) else read_coco(annotations, images)
    boxes = dataset.box_counts()
    if not boxes:
        raise InputError("The annotations hold no boxes, so there is nothing to measure. Check that file.")
    class_map = class_map or {}
    if unknown := [name for name in class_map if name not in dataset.classes]:
        raise InputError(f"The annotations have no class {unknown[0]!r}. They have: {', '.join(dataset.classes)}.")
    wanted = {index: class_map.get(dataset.classes[index], dataset.classes[index]) for index in sorted(boxes)}

    detectors = list(map(copy.copy, detectors))
    for detector in detectors:
        detector.threshold, detector.clip = 0.0, False  # as published figures are measured
        detector.classes = [class_map.get(name, name) for name in dataset.classes] if detector.takes_prompts else None
    names = detectors[0].names()
    ids = {index: ids_named(name, names) for index, name in wanted.items()}
    mapped = [index for index in ids if ids[index]]
    missing = [wanted[index] for index in ids if not ids[index] and (not mapped or dataset.classes[index] in class_map)]
    if missing:
        raise InputError(
            f"The model has no class {_some(missing)}. It has {_some(list(names.values()))}. Name the model's class "
            "for each of yours with --map YOURS=MODELS (class_map in Python)."
        )
    renamed = {dataset.classes[i]: names[ids[i][0]] for i in mapped if names[ids[i][0]] != dataset.classes[i]}
    unmapped = {dataset.classes[i]: boxes[i] for i in ids if not ids[i]}
    # The model cannot tell apart classes that it has one name for, so they count as one.
    titles = {i: " + ".join(dataset.classes[other] for other in mapped if ids[other] == ids[i]) for i in mapped}
    dataset = dataset.regrouped(titles, list(dict.fromkeys(titles.values())))
    pairs = np.array(sorted({(label, dataset.classes.index(titles[i])) for i in mapped for label in ids[i]}))

    def candidates(result: Detections) -> tuple[np.ndarray, float]:
        rows, pair = np.nonzero(result.label_ids[:, None] == pairs[:, 0])
        table = np.column_stack([result.boxes[rows], result.scores[rows], pairs[pair, 1]])
        return table.astype(np.float32), result.timings["model"]

    def detect(paths: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        for detector in detectors if len(detectors) > 1 else []:
            detector(list(paths[:1]))  # packing the weights is no part of the times
        return zip(*(map(candidates, detector(iter(paths))) for detector in detectors), strict=True)

    def measure(found: Sequence[np.ndarray], times: Sequence[float]) -> Evaluation:
        (overall, rows), boxes = coco_metrics(dataset, found), dataset.box_counts()
        per_class = {name: rows[index] | {"boxes": boxes[index]} for index, name in enumerate(dataset.classes)}
        return Evaluation(overall, per_class, len(dataset.images), unmapped, renamed, statistics.median(times))

    ranks, by_image = Ranks(), []
    with progress_bar(len(dataset.images), progress and ranks.is_first, leave=False) as bar:
        for results in ranks.share([image.path for image in dataset.images], detect):
            by_image.append(results)
            bar.update()
    return ranks.from_first(lambda: [measure(*zip(*results, strict=True)) for results in zip(*by_image, strict=True)])


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
