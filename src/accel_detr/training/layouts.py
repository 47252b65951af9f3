"""Finds the annotations and images of a data set's folder."""

import re
from pathlib import Path
from typing import NamedTuple

from accel_detr.errors import InputError

_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info", "labels_")


class Split(NamedTuple):
    annotations: Path
    #: Where its images may be, the likeliest first.
    folders: list[Path]


def find_splits(root: Path) -> tuple[Split, Split | None]:
    """Training and validation, in COCO's, Roboflow's, CVAT's or Label Studio's layout."""
    if not root.is_dir():
        raise InputError(f"The data folder {root} does not exist. Check the path; a single file goes to --annotations.")
    files = [
        file
        for file in sorted([*root.glob("*.json"), *root.glob("*/*.json")])
        if not file.name.startswith((".", *_OTHER_TASKS)) and "__MACOSX" not in file.parts
    ]
    train, val, test = ([file for file in files if _belongs(file.relative_to(root), split)] for split in _WORDS)
    train = train or [file for file in files if file not in val + test]
    if len(train) != 1 or len(val) > 1:
        found = ", ".join(str(file.relative_to(root)) for file in files[:6]) or "no JSON file"
        raise InputError(
            f"Cannot tell which annotations in {root} to train on; it has {found}. Expected "
            "annotations/instances_train.json or train/_annotations.coco.json. Name them with --annotations."
        )
    return _split(root, train[0]), _split(root, val[0]) if val else None


def _belongs(path: Path, split: str) -> bool:
    return not set(re.findall("[a-z]+", str(path).lower())).isdisjoint(_WORDS[split])


def _split(root: Path, file: Path) -> Split:
    name = file.stem.removeprefix("instances_")
    folders = [root / name, root / "images" / name, file.parent, file.parent / "images", root / "images", root]
    return Split(file, [folder for folder in dict.fromkeys(folders) if folder.is_dir()])
