"""Finds the annotations and images in a folder of COCO files, and tells splits by their names."""

import mmap
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from accel_detr.errors import InputError
from accel_detr.labels.builder import SPLIT_NAMES, files_in
from accel_detr.labels.text_files import check_json_size

_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
_LONGEST_PATH = 4096
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


class Split(NamedTuple):
    annotations: Path
    #: Where its images may be, the likeliest first.
    folders: list[Path]


def files_by_split(root: Path, as_released: bool = False) -> dict[str, list[Path]]:
    """Return the files in COCO's, Roboflow's, CVAT's, Datumaro's or Label Studio's layout. No split is empty."""
    candidates = [file for file in _json_files(root) if not is_for_another_task(file)]
    files = list(filter(_may_be_coco, candidates))
    if not as_released:  # a file that is named like another split's counts even if it is empty or cut off
        patterns = {_without_split(file.relative_to(root)) for file in files}
        files = [file for file in candidates if _without_split(file.relative_to(root)) in patterns]
    found = {split: [file for file in files if _belongs(file.relative_to(root), split)] for split in _WORDS}
    unnamed = [file for file in files if not any(file in some for some in found.values())]
    if not found["train"]:
        found["train"] = unnamed
    else:
        for file in unnamed:  # such as CVAT's subset `default`
            name = file.parent.name if file.name.startswith("_") else file.stem.removeprefix("instances_")
            found.setdefault(name, []).append(file)
    return {split: some for split, some in found.items() if some}


def is_for_another_task(file: Path) -> bool:
    """Tell whether the file holds captions, keypoints or the like.

    That includes the file of picture tags that Datumaro writes.
    """
    is_tags = file.name.startswith("labels_") and file.with_name(f"instances{file.name[6:]}").is_file()
    return is_tags or file.name.startswith(_OTHER_TASKS)


def _json_files(root: Path) -> list[Path]:
    return sorted(files_in(root, ".json", depth=1))


def split_of(file: Path) -> Split:
    """Return the split for a file that was named by itself.

    Its images are beside it, or where its data set's layout has them.
    """
    if file.absolute().parent.name.lower() != "annotations":
        root, inside = file.parent, Path(file.name)
    else:
        root, inside = Path(os.path.normpath(file.parent / "..")), Path("annotations", file.name)
    split = next((name for name in _WORDS if _belongs(inside, name)), "")
    return Split(file, list(dict.fromkeys([file.parent, *split_in(root, root / inside, split).folders])))


def has_coco_files(root: Path, files: list[Path]) -> bool:
    return bool(files_by_split(root))


def split_named(path: Path | str) -> str | None:
    """Return the split that the path names, or None. The last part that names one decides."""
    return next((name for part in Path(path).parts[::-1] for name in _WORDS if _belongs(Path(part), name)), None)


def find_image(folders: list[Path], file_name: str) -> str | None:
    if len(file_name) > _LONGEST_PATH:
        return None
    return next((path for folder in folders for path in _places(folder, file_name) if os.path.isfile(path)), None)


def _belongs(path: Path, split: str) -> bool:
    return not set(re.findall("[a-z]+", str(path).lower())).isdisjoint(_WORDS.get(split, ()))


def _without_split(path: Path) -> str:
    return re.sub("[a-z]+", lambda word: "*" if word[0] in SPLIT_NAMES else word[0], str(path).lower())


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


def split_in(root: Path, file: Path, split: str) -> Split:
    name, beside = file.stem.removeprefix("instances_"), [file.parent, file.parent / "images", file.parent / "data"]
    named = [path for path in sorted([*root.glob("*"), *root.glob("images/*")]) if _belongs(Path(path.name), split)]
    own = beside if _belongs(file.parent.relative_to(root), split) else []
    folders = [root / name, root / "images" / name, *own, *named, root / "images", *beside, root]
    return Split(file, [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)])


def _places(folder: Path, file_name: str) -> Iterator[str]:
    """Yield the paths where an image may be.

    Tools write paths from their own machine, so leading folders are dropped one by one.
    """
    plain = file_name.replace("\\", "/")
    for spelling in (plain, urllib.parse.unquote(plain), *(unicodedata.normalize(f, plain) for f in ("NFC", "NFD"))):
        parts = [part for part in spelling.split("/") if part]
        for start in range(len(parts)):
            path = os.path.join(folder, *parts[start:])
            yield path
            if start < len(parts) - 1 and os.path.isdir(os.path.dirname(path)):
                break  # its folder is here, so a file of that name elsewhere is another picture
    yield os.path.join(folder, file_name)  # an absolute path that still holds
