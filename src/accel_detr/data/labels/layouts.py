"""Finds the annotations and images in a folder of COCO files, and tells splits by their names."""

import mmap
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from accel_detr.data.labels.documents import check_json_size
from accel_detr.errors import InputError

_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
_LONGEST_PATH = 4096
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


class Split(NamedTuple):
    annotations: Path
    #: Where its images may be, the likeliest first.
    folders: list[Path]


def find_splits(root: Path) -> tuple[Split, Split | None]:
    """Training and validation, in COCO's, Roboflow's, CVAT's, Datumaro's or Label Studio's layout."""
    files = _files_by_split(root)
    if len(files["train"]) != 1 or len(files["val"]) > 1:
        raise _ambiguity(root, files, "train on")
    return _split(root, files["train"][0], "train"), _split(root, files["val"][0], "val") if files["val"] else None


def find_split(root: Path, split: str | None = None) -> Split:
    """By default validation, or the only file that there is."""
    files = _files_by_split(root)
    if split is None:
        split = "val" if files["val"] or sum(map(len, files.values())) != 1 else max(files, key=files.__getitem__)
    if len(files[split]) != 1:
        raise _ambiguity(root, files, f"take for the split {split!r}")
    return _split(root, files[split][0], split)


def split_of(file: Path) -> Split:
    """For a file that was named by itself. Its images are beside it, or where its data set's layout has them."""
    if file.absolute().parent.name.lower() != "annotations":
        root, inside = file.parent, Path(file.name)
    else:
        root, inside = Path(os.path.normpath(file.parent / "..")), Path("annotations", file.name)
    split = next((name for name in _WORDS if _belongs(inside, name)), "")
    return Split(file, list(dict.fromkeys([file.parent, *_split(root, root / inside, split).folders])))


def has_coco_files(root: Path) -> bool:
    return os.path.isdir(root) and any(_files_by_split(root).values())


def split_named(path: Path | str) -> str | None:
    """The split that the last of its parts to name one names."""
    return next((name for part in Path(path).parts[::-1] for name in _WORDS if _belongs(Path(part), name)), None)


def find_image(folders: list[Path], file_name: str) -> str | None:
    if len(file_name) > _LONGEST_PATH:
        return None
    return next((path for folder in folders for path in _places(folder, file_name) if os.path.isfile(path)), None)


def _files_by_split(root: Path) -> dict[str, list[Path]]:
    if not os.path.isdir(root):
        raise InputError(f"The data folder {root} does not exist. Check the path; a single file goes to --annotations.")
    files = [
        file
        for file in sorted([*root.glob("*.json"), *root.glob("*/*.json")])
        if not file.name.startswith((".", *_OTHER_TASKS)) and "__MACOSX" not in file.parts and _may_be_coco(file)
    ]
    # Datumaro writes each picture's tags to a file of their own.
    files = [f for f in files if not (f.name.startswith("labels_") and f.with_name(f"instances{f.name[6:]}") in files)]
    found = {split: [file for file in files if _belongs(file.relative_to(root), split)] for split in _WORDS}
    return found | {"train": found["train"] or [file for file in files if file not in found["val"] + found["test"]]}


def _ambiguity(root: Path, files: dict[str, list[Path]], purpose: str) -> InputError:
    names = sorted({str(file.relative_to(root)) for some in files.values() for file in some})
    return InputError(
        f"Cannot tell which annotations in {root} to {purpose}; it has {', '.join(names[:6]) or 'no COCO file'}. "
        "Expected annotations/instances_train.json or train/_annotations.coco.json. Name them with --annotations."
        + " YOLO labels need a data.yaml or classes.txt, and Pascal VOC's are .xml files."
        * (not names)
    )


def _belongs(path: Path, split: str) -> bool:
    return not set(re.findall("[a-z]+", str(path).lower())).isdisjoint(_WORDS.get(split, ()))


def _may_be_coco(file: Path) -> bool:
    if not os.path.isfile(file):
        return False
    try:
        check_json_size(file)
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:

            def has(key: str) -> bool:
                return any(content.rfind(f'"{key}"'.encode(f"utf-{kind}")) >= 0 for kind in ("8", "16-le", "32-le"))

            # Label Studio puts one with categories alone beside its YOLO labels.
            return has("categories") and (file.name != "notes.json" or has("images"))
    except InputError:
        raise
    except (OSError, ValueError):
        return False


def _split(root: Path, file: Path, split: str) -> Split:
    name, beside = file.stem.removeprefix("instances_"), [file.parent, file.parent / "images", file.parent / "data"]
    named = [path for path in sorted([*root.glob("*"), *root.glob("images/*")]) if _belongs(Path(path.name), split)]
    own = beside if _belongs(file.parent.relative_to(root), split) else []
    folders = [root / name, root / "images" / name, *own, *named, root / "images", *beside, root]
    return Split(file, [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)])


def _places(folder: Path, file_name: str) -> Iterator[str]:
    """Tools write paths from their own machine, so leading folders are dropped one by one."""
    plain = file_name.replace("\\", "/")
    for spelling in (plain, urllib.parse.unquote(plain), *(unicodedata.normalize(f, plain) for f in ("NFC", "NFD"))):
        parts = [part for part in spelling.split("/") if part]
        for start in range(len(parts)):
            yield (path := os.path.join(folder, *parts[start:]))
            if start < len(parts) - 1 and os.path.isdir(os.path.dirname(path)):
                break  # its folder is here, so a file of that name elsewhere is another picture
    yield os.path.join(folder, file_name)  # an absolute path that still holds
