"""The padded form of labels, and the checks on them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel_detr.errors import InputError

#: Beyond the last one, its multiples.
BUCKETS = (8, 16, 32, 64, 128)
_CERTAINLY_PIXELS = 4.0
#: Padding there would compile a graph for each combination of box counts, which costs more than fetching the labels.
_COMPILING_DEVICES = ("hpu", "lazy")


class PaddedTargets(TypedDict):
    """A batch's labels, padded to one length. What lies past a count is ignored.

    It is a plain dict, so that data loaders pin it and Trainer moves it.
    """

    class_labels: Tensor  # [B,T] integers
    boxes: Tensor  # [B,T,4]: centre x, centre y, width and height, as fractions of the unpadded image
    counts: Tensor  # [B]


def bucket_for(count: int, buckets: Sequence[int] = BUCKETS) -> int:
    return min((size for size in buckets if size >= count), default=-(-count // max(buckets)) * max(buckets))


@torch.compiler.disable  # or every new combination of box counts would compile again
def pad_targets(
    labels: Sequence[Mapping[str, Any]], num_classes: int | None = None, buckets: Sequence[int] = BUCKETS
) -> PaddedTargets:
    """Pad transformers' list of labels to the smallest bucket that holds every image's boxes.

    Values are checked if they are on the CPU, classes against `num_classes` if it is given. Call this in a collator.
    """
    if not buckets or min(buckets) < 1:
        raise InputError(f"buckets must be positive sizes, not {buckets}.")
    if not isinstance(labels, Sequence) or not labels:
        raise InputError("labels must be a list with one dict for each image, or the result of pad_targets.")
    classes, boxes = zip(*(_unpack(label, image) for image, label in enumerate(labels)), strict=True)
    counts = [len(image) for image in classes]
    size = bucket_for(max(counts), buckets)

    def padded(images: Sequence[Tensor]) -> Tensor:
        full_length = images[0].new_zeros(size, *images[0].shape[1:])
        return pad_sequence([*images, full_length], batch_first=True)[:-1]

    targets = PaddedTargets(
        class_labels=padded(classes), boxes=padded(boxes), counts=torch.tensor(counts, device="cpu")
    )
    check_values(targets, num_classes)
    return targets


def _unpack(label: Any, image: int) -> tuple[Tensor, Tensor]:
    if not isinstance(label, Mapping) or not {"class_labels", "boxes"} <= label.keys():
        raise InputError(f"The labels of image {image} must be a dict with 'class_labels' and 'boxes'.")
    classes, boxes = torch.as_tensor(label["class_labels"]), torch.as_tensor(label["boxes"])
    if boxes.device.type in _COMPILING_DEVICES:
        classes, boxes = classes.cpu(), boxes.cpu()
    if classes.numel() == boxes.numel() == 0:  # an empty list has no shape or type to speak of
        classes, boxes = classes.reshape(0).long(), boxes.reshape(0, 4)
    if classes.ndim != 1 or boxes.shape != (len(classes), 4):
        raise InputError(
            f"Image {image} has class_labels of shape {list(classes.shape)} and boxes of shape {list(boxes.shape)}. "
            "They must be [n] and [n, 4]."
        )
    if classes.is_floating_point():
        raise InputError(f"The class_labels of image {image} are {classes.dtype}. Make them integers.")
    return classes.long(), boxes.to(torch.promote_types(boxes.dtype, torch.float32))


def prepare_targets(labels: Any, num_classes: int, num_queries: int) -> PaddedTargets:
    """Return the labels padded and checked, whether they come as a list or already padded."""
    if isinstance(labels, Mapping):
        targets = _check_layout(labels)
        check_values(targets, num_classes)
    else:
        targets = pad_targets(labels, num_classes)
    if _is_readable(targets["counts"]) and targets["counts"].numpy().max(initial=0) > num_queries:
        warnings.warn(
            f"accel_detr: an image has more boxes than the model's {num_queries} queries. Only the {num_queries} that "
            "match best count towards the loss. Raise num_queries, or crop such images.",
            stacklevel=1,  # from one place, so that Python shows it once
        )
    return targets


def _check_layout(labels: Mapping[str, Any]) -> PaddedTargets:
    classes, boxes, counts = (labels.get(key) for key in ("class_labels", "boxes", "counts"))
    if not (isinstance(classes, Tensor) and isinstance(boxes, Tensor) and isinstance(counts, Tensor)):
        raise InputError(
            f"Padded labels need the tensors 'class_labels', 'boxes' and 'counts', not {sorted(labels)}. "
            "Pass a list with one dict for each image, or the result of pad_targets."
        )
    fits = classes.ndim == 2 and boxes.shape == (*classes.shape, 4) and counts.shape == classes.shape[:1]
    if not fits or not classes.shape[1] or classes.is_floating_point() or counts.is_floating_point():
        raise InputError(
            "Padded labels must be integer class_labels [B,T], boxes [B,T,4] and integer counts [B], with T > 0. Got "
            f"{classes.dtype} {list(classes.shape)}, {list(boxes.shape)} and {counts.dtype} {list(counts.shape)}."
        )
    return PaddedTargets(class_labels=classes, boxes=boxes, counts=counts)


def _is_readable(*tensors: Tensor) -> bool:
    """Tell whether reading these tensors costs no synchronisation and no graph break."""
    return not torch.compiler.is_compiling() and all(tensor.is_cpu for tensor in tensors)


def can_be_checked(targets: PaddedTargets) -> bool:
    return _is_readable(targets["class_labels"], targets["boxes"], targets["counts"])


def check_values(targets: PaddedTargets, num_classes: int | None) -> None:
    if can_be_checked(targets):
        check_on_host(targets, num_classes)


def check_on_host(targets: PaddedTargets, num_classes: int | None) -> None:
    classes, counts = targets["class_labels"].cpu().numpy(), targets["counts"].cpu().numpy()
    boxes = targets["boxes"].detach().cpu().float().numpy()
    for image in np.flatnonzero((counts < 0) | (counts > classes.shape[1]))[:1]:
        raise InputError(f"Image {image} has a count of {counts[image]}, but room for {classes.shape[1]} boxes.")

    real = np.arange(classes.shape[1]) < counts[:, None]
    known = "be 0 or more" if num_classes is None else f"be 0 to {num_classes - 1}; check config.num_labels"
    faults = {
        f"its class must {known}": (classes < 0) | (classes >= (np.inf if num_classes is None else num_classes)),
        "its numbers must be finite": ~np.isfinite(boxes).all(-1),
        "its width and height cannot be negative; boxes are (centre x, centre y, width, height)": (
            boxes[..., 2:] < 0
        ).any(-1),
    }
    for fault, found in faults.items():
        for image, box in np.argwhere(found & real)[:1]:
            numbers = ", ".join(f"{number:g}" for number in boxes[image, box])
            raise InputError(f"Box {box} of image {image} (class {classes[image, box]}, [{numbers}]): {fault}.")
    if (boxes[real] > _CERTAINLY_PIXELS).any():
        warnings.warn("accel_detr: some boxes look like pixels. Divide them by the image's size.", stacklevel=1)


def unpad_targets(targets: PaddedTargets) -> list[dict[str, Tensor]]:
    """Return the labels as the list that transformers' own code takes. This reads the counts on the host."""
    return [
        {"class_labels": targets["class_labels"][image, :count], "boxes": targets["boxes"][image, :count]}
        for image, count in enumerate(targets["counts"].tolist())
    ]
