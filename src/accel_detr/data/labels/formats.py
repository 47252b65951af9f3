"""Tells a data set's format, and finds its splits."""

import os
from pathlib import Path

from accel_detr.data.labels import hugging_face, layouts, voc, yolo
from accel_detr.data.labels.coco import read_coco
from accel_detr.data.labels.collecting import Part
from accel_detr.data.labels.dataset import LabelledSet, OnFault, refuse
from accel_detr.data.labels.layouts import Split
from accel_detr.errors import InputError

Location = str | os.PathLike[str]
_FILES = (".json", *yolo.YAML_SUFFIXES)


def training_splits(data: Path, box_format: str | None = None) -> tuple[Split | Part, Split | Part | None]:
    if (parts := _parts_of(data, box_format)) is None:
        return (layouts.split_of(data), None) if data.is_file() else layouts.find_splits(data)
    return _pick(data, parts, "train"), parts.get("val")


def read_labels(
    data: Location,
    split: str | None = None,
    images: Location | None = None,
    crowds: str = "auto",
    box_format: str | None = None,
) -> LabelledSet:
    """Of a folder, a data.yaml, a COCO file or a hub id. By default the validation split, or the only one."""
    path = Path(data).expanduser()
    parts, split = _parts_of(path, box_format), split and (layouts.split_named(split) or split)
    if split not in (None, "train", "val", "test", *(parts or ())):
        raise InputError("split must be train, val or test.")
    if parts is not None:
        part: Split | Part = _pick(path, parts, split or (next(iter(parts)) if len(parts) == 1 else "val"))
    elif os.path.isdir(path) or (path.suffix.lower() != ".json" and not os.path.lexists(path)):
        part = layouts.find_split(path, split)
    elif split and layouts.split_named(Path(*path.parts[-2:])) != split:
        raise InputError(f"{path} is a single file, and has no split {split!r}. Pass its folder, or leave --split out.")
    else:
        return read_coco(path, images, crowds=crowds)
    return read_split(with_images(part, images), crowds=crowds)


def read_split(split: Split | Part, on_fault: OnFault = refuse, crowds: str = "auto") -> LabelledSet:
    return split.read(on_fault) if isinstance(split, Part) else read_coco(*split, on_fault, crowds)


def with_images(split: Split | Part, folder: Location | None) -> Split | Part:
    if folder and isinstance(split, Part):
        raise InputError(
            f"{split.annotations} says where its images are. --images and --val-images are for COCO files."
        )
    return Split(split.annotations, [Path(folder).expanduser()]) if folder else split


def _parts_of(path: Path, box_format: str | None) -> dict[str, Part] | None:
    """None for COCO, which comes first where a folder has several formats."""
    if hugging_face.is_saved(path) or (hugging_face.is_hub_id(path) and path.suffix.lower() not in _FILES):
        return hugging_face.parts_of(path, box_format)
    parts = None
    if not layouts.has_coco_files(path):
        if (parts := hugging_face.parts_of(path, box_format) if path.is_dir() else None) is not None:
            return parts
        parts = yolo.parts_of(path)
        parts = voc.parts_of(path) if parts is None else parts
    if box_format:
        raise InputError(f"--box-format is for Hugging Face data sets. Leave it out for {path}.")
    return parts


def _pick(data: Path, parts: dict[str, Part], split: str) -> Part:
    if split not in parts:
        others = f"It has {' and '.join(parts)}; `eval` takes --split" if parts else "Check its folders"
        raise InputError(f"Cannot find images for the split {split!r} of {data}. {others}.")
    return parts[split]
