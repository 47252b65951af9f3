"""Finds the known class that a model takes each new class for.

Starting from that class's scores keeps each query's role. From random ones, the matcher deals the roles out afresh,
and a small data set is not enough to learn them again.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection

import torch
from torchvision.ops import box_iou

from accel_detr.detection.detector import Detector
from accel_detr.labels.dataset import LabelledSet

_IMAGES_PER_CLASS, _IMAGES = 8, 64
_SAME_OBJECT = 0.5  # IoU
_LEAST_SCORE = 0.1


def find_lookalikes(detector: Detector, dataset: LabelledSet, new: Collection[int]) -> dict[int, int]:
    """Map each class in `new` to the label id that the model most often sees in its boxes, weighted by score.

    A class on whose boxes the model finds nothing is left out.
    """
    examples = [[image for image in dataset.images if any(n.category == c for n in image.annotations)] for c in new]
    in_turn = (images[turn] for turn in range(_IMAGES_PER_CLASS) for images in examples if turn < len(images))
    images = list({image.path: image for image in in_turn}.values())[:_IMAGES]

    votes: defaultdict[int, Counter[int]] = defaultdict(Counter)
    detector = copy.copy(detector)
    detector.takes_all_pages = False
    results = detector((image.path for image in images), threshold=_LEAST_SCORE)
    for image, result in zip(images, results, strict=True):
        overlaps = box_iou(torch.tensor([note.box for note in image.annotations]), torch.from_numpy(result.boxes))
        for note, row in zip(image.annotations, overlaps, strict=True):
            if note.category in new:
                found = (row > _SAME_OBJECT).nonzero()
                if found.numel():
                    best = result[int(found[0])]  # the most confident
                    votes[note.category][best.label_id] += best.score  # type: ignore[assignment]
    return {category: counts.most_common(1)[0][0] for category, counts in votes.items()}
