"""The result of scoring detections, whether a model has just made them or a file holds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from accel_detr.errors import InputError
from accel_detr.evaluation.coco_metrics import Metrics, Tally
from accel_detr.labels.class_names import ids_named
from accel_detr.labels.dataset import LabelledSet


class Scored(NamedTuple):
    dataset: LabelledSet
    #: [N,6] for each image: corners, score and the set's class.
    rows: list[np.ndarray]
    max_detections: int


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
    #: What a report is made from, if it was asked for. Only the first process has it.
    detections: Scored | None = field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.metrics,
            **{name: value for name, value in vars(self).items() if name not in ("metrics", "model_ms", "detections")},
        }


def wanted_classes(dataset: LabelledSet, class_map: Mapping[str, str]) -> dict[int, str]:
    """Return the name that a detector should have for each class with boxes."""
    boxes = dataset.box_counts()
    if not boxes:
        raise InputError("The annotations hold no boxes, so there is nothing to measure. Check that file.")
    if unknown := [name for name in class_map if name not in dataset.classes]:
        raise InputError(f"The annotations have no class {unknown[0]!r}. They have: {', '.join(dataset.classes)}.")
    return {index: class_map.get(dataset.classes[index], dataset.classes[index]) for index in sorted(boxes)}


class ClassMatch:
    """Matches a set's classes to a detector's `names`. Its `dataset` keeps only those that the detector can find."""

    def __init__(self, dataset: LabelledSet, names: Mapping[int, str], class_map: Mapping[str, str]) -> None:
        wanted, boxes, own = wanted_classes(dataset, class_map), dataset.box_counts(), dataset.classes
        ids = {index: ids_named(name, names) for index, name in wanted.items()}
        mapped = [index for index in ids if ids[index]]
        if missing := [wanted[index] for index in ids if not ids[index] and (not mapped or own[index] in class_map)]:
            raise InputError(
                f"The model has no class {some(missing)}. It has {some(list(names.values()))}. Name the model's class "
                "for each of yours with --map YOURS=MODELS (class_map in Python)."
            )
        self._renamed = {own[i]: names[ids[i][0]] for i in mapped if names[ids[i][0]] != own[i]}
        self._unmapped = {own[i]: boxes[i] for i in ids if not ids[i]}
        # The model cannot tell apart classes that it has one name for, so they count as one.
        titles = {i: " + ".join(own[other] for other in mapped if ids[other] == ids[i]) for i in mapped}
        self.dataset = dataset.regrouped(titles, list(dict.fromkeys(titles.values())))
        pairs = {(label, self.dataset.classes.index(titles[i])) for i in mapped for label in ids[i]}
        self._pairs = np.array(sorted(pairs))

    def rows(self, boxes: np.ndarray, scores: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
        rows, pair = np.nonzero(label_ids[:, None] == self._pairs[:, 0])
        return np.column_stack([boxes[rows], scores[rows], self._pairs[pair, 1]]).astype(np.float32)

    def evaluation(self, tally: Tally, model_ms: float = 0.0) -> Evaluation:
        (overall, rows), boxes = tally.metrics(), self.dataset.box_counts()
        per_class = {name: rows[index] | {"boxes": boxes[index]} for index, name in enumerate(self.dataset.classes)}
        return Evaluation(overall, per_class, len(self.dataset.images), self._unmapped, self._renamed, model_ms)


def some(names: list[str]) -> str:
    return ", ".join(repr(name[:80]) for name in names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
