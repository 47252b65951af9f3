"""The numbers of a report."""

from collections import Counter
from typing import Any

import numpy as np

from accel_detr.evaluation.coco_metrics import precisions
from accel_detr.evaluation.report.mistakes import Kind, Mistakes
from accel_detr.evaluation.result import Evaluation, Scored

FORMAT = 1
THRESHOLDS = np.arange(1, 100) / 100
LISTED = 100


def figures_of(evaluation: Evaluation, scored: Scored, mistakes: Mistakes) -> dict[str, Any]:
    (detections, labels), dataset = mistakes, scored.dataset
    counts = np.bincount(labels["category"], minlength=len(dataset.classes))
    overall = _by_threshold(detections, len(labels))
    best = _best(overall)
    classes = {}
    for name, count, own in zip(dataset.classes, counts, _by_class(detections, len(counts)), strict=True):
        curve = precisions(own["kind"] == Kind.RIGHT, count)
        classes[name] = evaluation.per_class[name] | {
            "best": _best(_by_threshold(own, count)),
            "precision_by_recall": curve.round(4).tolist(),
        }
    kept = mistakes.above(best["threshold"])
    unlabelled = kept[kept["kind"] == Kind.BACKGROUND][:LISTED]
    return {
        "accel_detr_report": FORMAT,
        "metrics": evaluation.metrics,
        "images": evaluation.images,
        "unmapped_classes": evaluation.unmapped_classes,
        "best": best,
        "by_threshold": {name: values.round(4).tolist() for name, values in overall.items()},
        "errors": _costs(mistakes, kept, counts),
        "classes": classes,
        "confusion": [
            {
                "label": dataset.classes[label] if label >= 0 else None,
                "detected": dataset.classes[seen] if seen >= 0 else None,
                "count": count,
            }
            for (label, seen), count in sorted(_confusion(mistakes, kept).items())
        ],
        "worst_images": _worst_images(scored, mistakes, kept),
        "unlabelled": [
            {
                "image": dataset.images[row["image"]].path,
                "label": dataset.classes[row["category"]],
                "score": round(float(row["score"]), 4),
                "box": [round(x, 1) for x in row["box"].tolist()],
            }
            for row in unlabelled
        ],
    }


def _by_class(detections: np.ndarray, classes: int) -> list[np.ndarray]:
    ordered = detections[np.argsort(detections["category"], kind="stable")]
    return np.split(ordered, np.searchsorted(ordered["category"], np.arange(1, classes)))


def _by_threshold(detections: np.ndarray, labels: int) -> dict[str, np.ndarray]:
    kept = np.searchsorted(-detections["score"], -THRESHOLDS.astype(np.float32), side="right")
    right = np.append(0, np.cumsum(detections["kind"] == Kind.RIGHT))[kept]
    return {
        "threshold": THRESHOLDS,
        "precision": np.where(kept > 0, right / np.maximum(kept, 1), 1),
        "recall": right / labels,
        "F1": 2 * right / (kept + labels),
    }


def _best(curves: dict[str, np.ndarray]) -> dict[str, float]:
    """Return the curves' values at the best F1. Among ties it takes the middle one, the safest for other pictures."""
    places = np.flatnonzero(curves["F1"] == curves["F1"].max())
    place = places[len(places) // 2] if curves["F1"].any() else 0
    return {name: round(float(values[place]), 4) for name, values in curves.items()}


def _ap50(detections: np.ndarray, counts: np.ndarray) -> float:
    """Return the mean AP50 over the classes. A class without labels is left out, unless it has detections."""
    pairs = zip(_by_class(detections, len(counts)), counts, strict=True)
    scores = [precisions(own["kind"] == Kind.RIGHT, max(n, 1)).mean() for own, n in pairs if n or len(own)]
    return float(np.mean(scores)) if scores else 0.0


def _costs(mistakes: Mistakes, kept: np.ndarray, counts: np.ndarray) -> dict[str, dict[str, Any]]:
    """Return for each kind of mistake the AP50 that fixing it would gain, and its count at the best threshold."""
    (detections, labels), base = mistakes, _ap50(mistakes.detections, counts)
    # Of the near misses of a label that nothing found, the most confident can become right. The others go.
    is_open = ~np.append(mistakes.found_by(detections), True)
    near = np.flatnonzero(is_open[detections["label"]])
    mendable = near[np.unique(detections["label"][near], return_index=True)[1]]
    costs = {}
    for kind in list(Kind)[1:-1]:
        mended, own = detections.copy(), mendable[detections["kind"][mendable] == kind]
        mended["kind"][own], mended["category"][own] = Kind.RIGHT, labels["category"][mended["label"][own]]
        costs[kind.name.lower()] = _ap50(mended[mended["kind"] != kind], counts), (kept["kind"] == kind).sum()
    is_seen, is_seen_above = (np.isin(np.arange(len(labels)), some["label"]) for some in (detections, kept))
    seen = np.bincount(labels["category"][is_seen], minlength=len(counts))
    costs["missed"] = _ap50(detections, seen), (~is_seen_above).sum()
    return {name: {"AP50_cost": round(max(0, ap - base), 6), "count": int(n)} for name, (ap, n) in costs.items()}


def _confusion(mistakes: Mistakes, kept: np.ndarray) -> Counter[tuple[int, int]]:
    """Count the pairs of (label's class, detection's class), with -1 for the background. Each label counts once."""
    classes, is_taken = mistakes.labels["category"].tolist(), mistakes.found_by(kept)
    pairs: Counter[tuple[int, int]] = Counter()
    for kind, label, seen in zip(*(kept[name].tolist() for name in ("kind", "label", "category")), strict=True):
        if kind == Kind.RIGHT or (kind == Kind.WRONG_CLASS and not is_taken[label]):
            is_taken[label] = True
            pairs[classes[label], seen] += 1
        else:
            pairs[-1, seen] += 1
    pairs.update((classes[label], -1) for label in np.flatnonzero(~is_taken))
    return pairs


def _worst_images(scored: Scored, mistakes: Mistakes, kept: np.ndarray) -> list[dict[str, Any]]:
    images = scored.dataset.images
    wrong = np.bincount(kept["image"][kept["kind"] != Kind.RIGHT], minlength=len(images))
    unfound = np.bincount(mistakes.labels["image"][~mistakes.found_by(kept)], minlength=len(images))
    return [
        {"image": images[i].path, "place": int(i), "wrong": int(wrong[i]), "not_found": int(unfound[i])}
        for i in np.argsort(-(wrong + unfound), kind="stable")[:LISTED]
        if wrong[i] + unfound[i]
    ]
