"""COCO photos for the peers: to calibrate on, to time on, and to score at the one size that an export takes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from accel_detr.evaluation.coco_metrics import Tally
from accel_detr.labels.class_names import ids_named
from accel_detr.labels.coco import read_coco
from accel_detr.media.images import load_image
from accel_detr.media.resizing import resize
from accel_detr.reference.boxes import corners

_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def _pixels(path: str | Path, size: Sequence[int]) -> Tensor:
    """Stretched to `size`, for every peer alike."""
    levels = resize(load_image(path), (size[1], size[0]), Image.Resampling.BILINEAR)
    return ((levels / 255 - _MEAN) / _DEVIATION).permute(2, 0, 1)[None].contiguous()


def calibration_photos(folder: Path, size: Sequence[int], count: int) -> list[Tensor]:
    return [_pixels(path, size) for path in sorted((folder / "train2017").glob("*.jpg"))[:count]]


def photo_batch(folder: Path, shape: Sequence[int], number: int) -> Tensor:
    """To time on. Our kernels skip zeros, so their speed depends a little on the picture."""
    paths = sorted((folder / "val2017").glob("*.jpg"))
    return torch.cat([_pixels(paths[(number * shape[0] + i) % len(paths)], shape[2:]) for i in range(shape[0])])


def average_precision(
    run: Callable[[Tensor], Sequence[Tensor]], folder: Path, size: Sequence[int], names: dict[int, str]
) -> float | None:
    """Of a model that scores by a softmax, as DETR does."""
    dataset, found = read_coco(folder / "annotations/instances_val2017.json", folder / "val2017"), []
    classes = {label: index for index, name in enumerate(dataset.classes) for label in ids_named(name, names)}
    for image in dataset.images:
        logits, boxes = run(_pixels(image.path, size))
        scores, labels = logits[0].softmax(-1)[:, :-1].max(-1)
        mapped = [classes.get(label, -1) for label in labels.tolist()]
        rows = np.column_stack([corners(boxes[0]) * torch.tensor(image.size * 2), scores, mapped])
        found.append(rows[rows[:, 5] >= 0])
    return Tally.of(dataset, found).metrics()[0]["AP"]
