"""Measures a detector on a labelled set."""

import copy
import os
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from accel_detr.common.limits import check_whole_numbers
from accel_detr.data.labels.class_names import ids_named
from accel_detr.data.labels.coco import read_coco
from accel_detr.data.labels.dataset import LabelledSet
from accel_detr.detection.detector import Detector
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.jobs.metrics import MAX_DETECTIONS, Metrics, Tally
from accel_detr.jobs.progress import progress_bar
from accel_detr.jobs.ranks import Ranks
from accel_detr.jobs.verdicts import judge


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
    max_detections: int = MAX_DETECTIONS,
    crowds: str = "auto",
) -> Evaluation:
    """COCO metrics on all of the model's boxes, whatever the detector's threshold and classes.

    Classes are matched by name; `class_map` gives the model's name for those of the set that differ. A model with text
    prompts is asked for the set's classes. Under torchrun the images are shared, and every process gets the result.
    `max_detections` is how many detections of one class count in one image. `crowds` is as for `read_coco`.
    """
    return evaluate_in_turn(
        [detector],
        annotations,
        images,
        class_map=class_map,
        progress=progress,
        max_detections=max_detections,
        crowds=crowds,
    )[0]


def evaluate_in_turn(
    detectors: Sequence[Detector],
    annotations: str | os.PathLike[str] | LabelledSet,
    images: str | os.PathLike[str] | None = None,
    *,
    class_map: Mapping[str, str] | None = None,
    progress: bool = False,
    max_detections: int = MAX_DETECTIONS,
    crowds: str = "auto",
) -> list[Evaluation]:
    """`evaluate` for several forms of one model. They take turns on the images, so that their times compare."""
    check_whole_numbers(max_detections=max_detections)
    dataset = annotations
    if not isinstance(dataset, LabelledSet):
        dataset = read_coco(dataset, images, crowds=crowds)
        dataset.warn()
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
        detector.keep_images, detector.least_candidates = False, max_detections
        detector.classes = list(dict.fromkeys(wanted.values())) if detector.takes_prompts else None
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

    def judged(place: int, result: Detections) -> _Judged:
        rows, pair = np.nonzero(result.label_ids[:, None] == pairs[:, 0])
        table = np.column_stack([result.boxes[rows], result.scores[rows], pairs[pair, 1]]).astype(np.float32)
        return _Judged(judge(dataset.images[place], table, max_detections), len(result), result.timings["model"])

    def detect(places: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        paths = [dataset.images[place].path for place in places]
        for detector in detectors if len(detectors) > 1 else []:
            detector(paths[:1])  # packing the weights is no part of the times
        return zip(*(map(judged, places, detector(iter(paths))) for detector in detectors), strict=True)

    def measure(tally: Tally, times: Sequence[float]) -> Evaluation:
        (overall, rows), boxes = tally.metrics(), dataset.box_counts()
        per_class = {name: rows[index] | {"boxes": boxes[index]} for index, name in enumerate(dataset.classes)}
        return Evaluation(overall, per_class, len(dataset.images), unmapped, renamed, statistics.median(times))

    ranks, offered = Ranks(), 0
    tallies: list[tuple[Tally, list[float]]] = [(Tally(dataset, max_detections), []) for _ in detectors]
    with progress_bar(len(dataset.images), progress and ranks.is_first, leave=False) as bar:
        for results in ranks.share(range(len(dataset.images)), detect):
            for (tally, times), result in zip(tallies, results, strict=True):
                tally.add(result.verdicts)
                times.append(result.model_ms)
                offered = max(offered, result.offered)
            bar.update()
    for cap in _caps(dataset, offered, max_detections, detectors[0].model.config) if ranks.is_first else []:
        warnings.warn(cap, stacklevel=3)
    return ranks.from_first(lambda: [measure(*parts) for parts in tallies])


class _Judged(NamedTuple):
    verdicts: np.ndarray
    offered: int  # boxes, of any class
    model_ms: float


def _caps(dataset: LabelledSet, offered: int, max_detections: int, config: Any) -> Iterator[str]:
    """Why even a faultless model could not score 1."""
    counts = {image.path: Counter(n.category for n in image.annotations if n.counts) for image in dataset.images}
    in_all = {path: classes.total() for path, classes in counts.items()}
    of_a_class = {path: max(classes.values(), default=0) for path, classes in counts.items()}
    queries = getattr(config, "num_queries", offered)
    limits = [
        (in_all, queries, f"boxes than the model's {queries} queries", "A model with more queries can find them all."),
        (of_a_class, max_detections, f"boxes of a class than the {max_detections} that the metric counts", ""),
    ]
    if offered == max_detections < queries:
        limits[1] = in_all, offered, f"boxes than the {offered} that are taken from this model", ""
    for boxes, limit, what, advice in limits:
        if over := sum(count > limit for count in boxes.values()):
            fullest = max(boxes, key=boxes.__getitem__)
            yield (
                f"{over} images have more {what}, which caps the score: {fullest} has {boxes[fullest]}. "
                + (advice or f"Pass --max-detections {boxes[fullest]} or more.")
            )


def _some(names: list[str]) -> str:
    return ", ".join(repr(name[:80]) for name in names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
