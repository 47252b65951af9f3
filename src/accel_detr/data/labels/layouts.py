"""Finds the annotations and images of a data set's folder."""

import re
from pathlib import Path
from typing import NamedTuple

from accel_detr.errors import InputError

_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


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
        if not file.name.startswith((".", *_OTHER_TASKS)) and "__MACOSX" not in file.parts and _may_be_coco(file)
    ]
    train, val, test = ([file for file in files if _belongs(file.relative_to(root), split)] for split in _WORDS)
    train = train or [file for file in files if file not in val + test]
    if len(train) != 1 or len(val) > 1:
        found = ", ".join(str(file.relative_to(root)) for file in files[:6]) or "no COCO file"
        raise InputError(
            f"Cannot tell which annotations in {root} to train on; it has {found}. Expected "
            "annotations/instances_train.json or train/_annotations.coco.json. Name them with --annotations."
        )
    return _split(root, train[0], "train"), _split(root, val[0], "val") if val else None


def _belongs(path: Path, split: str) -> bool:
    return not set(re.findall("[a-z]+", str(path).lower())).isdisjoint(_WORDS[split])


def _may_be_coco(file: Path) -> bool:
    try:
        content = file.read_bytes()
    except OSError:
        return False
    return any('"categories"'.encode(encoding) in content for encoding in ("utf-8", "utf-16-le"))


def _split(root: Path, file: Path, split: str) -> Split:
    name, beside = file.stem.removeprefix("instances_"), [file.parent, file.parent / "images", file.parent / "data"]
    named = [path for path in sorted([*root.glob("*"), *root.glob("images/*")]) if _belongs(Path(path.name), split)]
    own = beside if _belongs(file.parent.relative_to(root), split) else []
    folders = [root / name, root / "images" / name, *own, *named, root / "images", *beside, root]
    return Split(file, [folder for folder in dict.fromkeys(folders) if folder.is_dir()])
