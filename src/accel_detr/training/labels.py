"""Checks a data set before the first step, and says what was done about each fault."""

import os
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from accel_detr.common.text import one_plain_line
from accel_detr.data.images import read_picture
from accel_detr.data.labels.class_names import ids_named
from accel_detr.data.labels.collecting import Part
from accel_detr.data.labels.dataset import Annotation, LabelledImage, LabelledSet
from accel_detr.data.labels.formats import read_split
from accel_detr.data.labels.layouts import Split
from accel_detr.detection.streams import available_cores, map_in_threads
from accel_detr.errors import InputError
from accel_detr.jobs.files import checksum

_HELD_OUT = 0.1


@dataclass
class CheckedData:
    #: Its boxes lie inside their pictures, and none is a crowd.
    train: LabelledSet
    validation: LabelledSet
    summary: list[str] = field(default_factory=list)
    #: Each names an entry, its fault, and what was done.
    findings: list[str] = field(default_factory=list)
    #: Each picture's checksum, by its path.
    checksums: dict[str, int | None] = field(default_factory=dict)

    @property
    def has_corrections(self) -> bool:
        """Whether anything was not taken as the files have it."""
        return bool(self.findings) or any("ignored" in line for line in self.summary)


def check_data(
    train: Split | Part,
    validation: Split | Part | None,
    renames: Mapping[str, str] | None,
    queries: int,
    seed: int,
    crowds: str = "auto",
) -> CheckedData:
    """`renames` gives the classes to keep, each with its new name. By default all that have boxes are kept."""
    findings: list[str] = []
    checksums: dict[str, int | None] = {}
    training = _read(train, crowds, findings, checksums)
    picked = renames is not None
    if renames is None:
        renames = {training.classes[index]: training.classes[index] for index in sorted(training.box_counts())}
    elif unknown := [name for name in renames if not ids_named(name, dict(enumerate(training.classes)))]:
        raise InputError(f"{train.annotations} has no class {unknown[0]!r}. It has: {', '.join(training.classes)}.")
    if validation is None:
        training, held_out = _hold_out(_with_classes(training, renames), seed)
    else:
        held_out = _read(validation, crowds, findings, checksums)
        _check_overlap(training, held_out, findings)
        for index, count in held_out.box_counts().items():
            if not picked and index not in _new_names(held_out, renames):
                name = held_out.classes[index]
                findings.append(
                    f"{validation.annotations}: training has no class {name!r}: its boxes ({count}) are left out"
                )
        training, held_out = _with_classes(training, renames), _with_classes(held_out, renames)

    unused = Counter(n.is_crowd for image in training.images for n in image.annotations if not n.counts)
    for image in training.images:
        boxes = (_on_the_picture(note, image, findings) for note in image.annotations if note.counts)
        image.annotations = list(filter(None, boxes))
        if len(image.annotations) > queries:
            findings.append(
                f"{image.path} has {len(image.annotations)} boxes and the model {queries} queries: "
                "each step uses those that match best"
            )
    data = CheckedData(training, held_out, [], list(map(one_plain_line, findings)), checksums)
    for name, part, split in (("Training", training, train), ("Validation", held_out, validation or train)):
        boxes_each = [sum(note.counts for note in image.annotations) for image in part.images]
        if not any(boxes_each):
            cause = f" The first fault: {data.findings[0]}." if findings else ""
            raise InputError(
                f"{name} has no usable box in {split.annotations}.{cause} Check the labels and the images."
            )
        data.summary.append(
            f"{name}: {len(boxes_each)} images ({boxes_each.count(0)} without boxes), {sum(boxes_each)} boxes."
        )
    data.summary += ["No validation set was found, so a tenth of the images was held out."] * (validation is None)
    data.summary += [f"{unused[True]} crowd regions are not trained on."] * bool(unused[True])
    data.summary += [f"{unused[False]} boxes are marked to be ignored, and are not trained on."] * bool(unused[False])
    return data


def _read(split: Split | Part, crowds: str, findings: list[str], checksums: dict[str, int | None]) -> LabelledSet:
    dataset = read_split(split, lambda fault: findings.append(f"{fault}: left out"), crowds)
    findings[:0] = dataset.remarks
    findings += dataset.adjustments

    def fault_of(image: LabelledImage) -> str | None:
        checksums[image.path] = checksum(image.path)
        try:
            read_picture(image.path, lambda _: (1, 1))
        except InputError as error:
            return f"{str(error).rstrip('.')}: left out"
        return None

    faults = list(map_in_threads(fault_of, dataset.images, available_cores(), ahead=64))
    findings += filter(None, faults)
    dataset.images = [image for image, fault in zip(dataset.images, faults, strict=True) if not fault]
    return dataset


def _hold_out(dataset: LabelledSet, seed: int) -> tuple[LabelledSet, LabelledSet]:
    """Images with boxes and without are split apart, so that both sides get boxes."""
    chosen: set[int] = set()
    for has_boxes in (True, False):
        group = [index for index, image in enumerate(dataset.images) if bool(image.annotations) == has_boxes]
        chosen |= set(random.Random(seed).sample(group, max(has_boxes and len(group) > 1, int(_HELD_OUT * len(group)))))
    train, validation = (
        [image for i, image in enumerate(dataset.images) if (i in chosen) == side] for side in (False, True)
    )
    return LabelledSet(dataset.classes, train, []), LabelledSet(dataset.classes, validation, [])


def _check_overlap(training: LabelledSet, validation: LabelledSet, findings: list[str]) -> None:
    """Splits often number their files alike, so the wrong folder can seem to fit."""
    boxes = {os.path.realpath(image.path): {note.box for note in image.annotations} for image in training.images}
    shared = [image for image in validation.images if os.path.realpath(image.path) in boxes]
    for image in shared:
        if boxes[os.path.realpath(image.path)] != {note.box for note in image.annotations}:
            raise InputError(
                f"{image.path} has other boxes in validation than in training, so it is probably another picture of "
                "the same name. Name the validation images' folder with --val-images."
            )
    if shared:
        findings.append(f"{len(shared)} validation images, such as {shared[0].path}, are trained on too: kept")


def _new_names(dataset: LabelledSet, renames: Mapping[str, str]) -> dict[int, str]:
    old = dict(enumerate(dataset.classes))
    return {index: new for name, new in renames.items() for index in ids_named(name, old)}


def _with_classes(dataset: LabelledSet, renames: Mapping[str, str]) -> LabelledSet:
    return dataset.regrouped(_new_names(dataset, renames), list(dict.fromkeys(renames.values())))


def _on_the_picture(note: Annotation, image: LabelledImage, findings: list[str]) -> Annotation | None:
    left, top, right, bottom = box = tuple(
        min(max(x, 0), side) for x, side in zip(note.box, image.size * 2, strict=True)
    )
    if min(right - left, bottom - top) < 1:
        findings.append(f"{note.entry}: less than a pixel of its box lies on {image.path}: left out")
        return None
    if max(abs(new - old) for new, old in zip(box, note.box, strict=True)) > 1:
        findings.append(f"{note.entry}: its box passes the edge of {image.path}: clipped")
    return note._replace(box=(left, top, right, bottom))
