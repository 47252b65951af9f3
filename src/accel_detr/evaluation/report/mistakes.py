"""Sorts detections by what is wrong with them, as TIDE does (Bolya and others, 2020), at an overlap of 0.5."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from accel_detr.evaluation.coco_matching import counted_rows, limit_for, overlaps_with, partners
from accel_detr.evaluation.result import Scored
from accel_detr.labels.dataset import LabelledImage

ON_TARGET, NEAR = 0.5, 0.1


class Kind(IntEnum):
    RIGHT = 0
    WRONG_CLASS = 1
    LOOSE_BOX = 2
    WRONG_CLASS_AND_LOOSE_BOX = 3
    DUPLICATE = 4
    BACKGROUND = 5
    #: On a crowd or a difficult object, or of a class that is not fully labelled.
    NEITHER = 6


#: `label` is the one that it has found or comes closest to, as a place among the labels of the whole set; or -1.
DETECTION = np.dtype(
    [("image", "i4"), ("box", "f4", 4), ("score", "f4"), ("category", "i4"), ("kind", "i1"), ("label", "i4")]
)
LABEL = np.dtype([("image", "i4"), ("box", "f4", 4), ("category", "i4")])


class Mistakes(NamedTuple):
    #: The detections, the most confident first.
    detections: np.ndarray
    #: The labels that count.
    labels: np.ndarray

    @classmethod
    def of(cls, scored: Scored) -> "Mistakes":
        parts: list[Any] = []
        labels: list[Any] = []
        for place, (image, rows) in enumerate(zip(scored.dataset.images, scored.rows, strict=True)):
            part = _sort_out(image, counted_rows(rows, limit_for(image, scored.max_detections))[0])
            part["image"] = place
            part["label"][part["label"] >= 0] += len(labels)
            parts.append(part)
            labels += [(place, note.box, note.category) for note in image.annotations if note.counts]
        detections = np.concatenate(parts)
        detections = detections[detections["kind"] != Kind.NEITHER]
        return cls(detections[np.argsort(-detections["score"], kind="stable")], np.array(labels, LABEL))

    def above(self, threshold: float) -> np.ndarray:
        return self.detections[self.detections["score"] >= np.float32(threshold)]

    def found_by(self, detections: np.ndarray) -> np.ndarray:
        """Return for each label whether one of these detections matches it correctly."""
        return np.isin(np.arange(len(self.labels)), detections["label"][detections["kind"] == Kind.RIGHT])


def _sort_out(image: LabelledImage, rows: np.ndarray) -> np.ndarray:
    found = np.zeros(len(rows), DETECTION)
    found["box"], found["score"], found["category"] = rows[:, :4], rows[:, 4], rows[:, 5]
    notes, overlaps = image.annotations, overlaps_with(image, rows[:, :4])
    counts = np.array([note.counts for note in notes], bool)
    is_same = found["category"][:, None] == np.array([note.category for note in notes], int)
    # One more column, so that there is a largest overlap where there are no labels.
    same, other = (np.pad((overlaps * mask)[:, counts], ((0, 0), (0, 1))) for mask in (is_same, ~is_same))
    best_same, best_other = same.max(1), other.max(1)
    is_loose = (best_same >= NEAR) & (best_same < ON_TARGET)
    found["kind"] = np.select(
        [is_loose, best_other >= ON_TARGET, best_same >= ON_TARGET, best_other >= NEAR],
        [Kind.LOOSE_BOX, Kind.WRONG_CLASS, Kind.DUPLICATE, Kind.WRONG_CLASS_AND_LOOSE_BOX],
        Kind.BACKGROUND,
    )
    found["label"] = np.select([is_loose, best_other >= ON_TARGET], [same.argmax(1), other.argmax(1)], -1)
    if image.complete is not None:
        found["kind"][~np.isin(found["category"], list(image.complete))] = Kind.NEITHER

    taken = partners(image, overlaps, found["category"])
    matched = np.flatnonzero(taken >= 0)
    is_right, places = counts[taken[matched]], np.cumsum(counts) - 1
    found["kind"][matched] = np.where(is_right, Kind.RIGHT, Kind.NEITHER)
    found["label"][matched] = np.where(is_right, places[taken[matched]], -1)
    return found
