"""Reads COCO annotations as labelling tools export them."""

import json
import math
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accel_detr.data.images import Header, read_header
from accel_detr.data.labels.dataset import Annotation, Box, LabelledImage, LabelledSet, OnFault, refuse
from accel_detr.data.sources import decode_text
from accel_detr.errors import InputError, one_line


def read_coco(
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str] | list[Path] | None = None,
    on_fault: OnFault = refuse,
) -> LabelledSet:
    """`images` is their folder, or several to try, by default that of `annotations`. Each image's header is read."""
    file = Path(annotations).expanduser()
    folders = images if isinstance(images, list) else [Path(images or file.parent).expanduser()]
    document = _parse(file)
    if not folders[0].is_dir():
        raise InputError(f"The image folder {folders[0]} does not exist. Check the path.")
    reader = _Reader(folders)
    for section, read in (
        ("categories", reader.category),
        ("images", reader.image),
        ("annotations", reader.annotation),
    ):
        for index, entry in enumerate(document.get(section) or []):
            has_id = isinstance(entry, dict) and "id" in entry
            name = f"{file}: {section}[{index}]" + (f" (id {entry['id']!r})" if has_id else "")
            try:
                if not isinstance(entry, dict):
                    raise InputError(f"it is {entry!r}, and not an object")
                read(entry, name)
            except InputError as fault:
                on_fault(f"{name}: {str(fault).rstrip('.')}")
    found = [image for image, _ in filter(None, reader.images.values())]
    boxes = [note.box for image in found if min(image.size) > 2 for note in image.annotations]
    if boxes and max(map(max, boxes)) <= 2:
        raise InputError(
            f"Every box in {file} lies within two pixels of the corner. COCO's bbox is in pixels, not fractions."
        )
    return LabelledSet(list(reader.classes), found, reader.adjustments)


def _parse(file: Path) -> dict[str, Any]:
    try:
        document = json.loads(decode_text(file.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read the annotations {file} ({one_line(error)}). Check the path.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{file} is not valid JSON ({error}). Export it again.") from None
    for section in ("images", "categories", "annotations"):
        value = document.get(section) if isinstance(document, dict) else None
        if not (isinstance(value, list) and value) and (section != "annotations" or value):
            raise InputError(f"{file} has no list of {section!r}. Export it in COCO's format for object detection.")
    return document


class _Reader:
    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._categories: dict[str, int | None] = {}
        self._names_by_path: dict[str, str] = {}
        self.classes: dict[str, int] = {}
        #: None for an image that was left out.
        self.images: dict[str, tuple[LabelledImage, Callable[[Box], Box]] | None] = {}
        self.adjustments: list[str] = []

    def category(self, entry: dict[str, Any], name: str) -> None:
        key = _new_id(entry, self._categories)
        title = entry.get("name")
        if not isinstance(title, str | int) or not str(title).strip():
            raise InputError("it has no name")
        # Roboflow repeats a class's name as its parent's.
        self._categories[key] = self.classes.setdefault(str(title).strip(), len(self.classes))

    def image(self, entry: dict[str, Any], name: str) -> None:
        key = _new_id(entry, self.images)
        file_name = entry.get("file_name") or entry.get("coco_url")
        if not isinstance(file_name, str):
            raise InputError("it has no file_name")
        path = next((p for folder in self._folders for p in _places(folder, file_name) if os.path.isfile(p)), None)
        if path is None:
            raise InputError(f"{file_name} is not in the image folder {self._folders[0]}")
        if self._names_by_path.setdefault(path, file_name) != file_name:
            raise InputError(f"{file_name} and {self._names_by_path[path]} both lead to {path}")
        header = read_header(path)
        stated = [_number(entry.get(side) or 0, side) for side in ("width", "height")]
        self.images[key] = LabelledImage(path, header.size), self._to_upright(path, header, *stated)

    def _to_upright(self, path: str, header: Header, width: float, height: float) -> Callable[[Box], Box]:
        """The stated size shows whether the labeller saw the picture upright, and at the size of the file."""
        if min(width, height) <= 0 or (width, height) == header.size:
            return lambda box: box
        orientation = (
            header.orientation
            if header.orientation > 4 and (width > height) != (header.size[0] > header.size[1])
            else 1
        )
        if orientation == 1 and abs(math.log(width / height * header.size[1] / header.size[0])) > 0.05:
            raise InputError(
                f"it is stated to be {width:g}x{height:g}, but {path} is {header.size[0]}x{header.size[1]}"
            )
        how = "turned with its EXIF rotation" if orientation > 1 else "scaled to the file's size"
        self.adjustments.append(f"{path} was labelled at {width:g}x{height:g}; its boxes were {how}")

        def moved(box: Box) -> Box:
            xs, ys = [x / width for x in box[0::2]], [y / height for y in box[1::2]]
            xs, ys = (ys, xs) if orientation > 1 else (xs, ys)
            left, right = sorted(header.size[0] * (1 - x if orientation in (6, 7) else x) for x in xs)
            top, bottom = sorted(header.size[1] * (1 - y if orientation in (7, 8) else y) for y in ys)
            return left, top, right, bottom

        return moved

    def annotation(self, entry: dict[str, Any], name: str) -> None:
        image, category = _id(entry, "image_id"), _id(entry, "category_id")
        if image not in self.images:
            raise InputError(f"no image has the id {image}")
        if (index := self._categories.get(category)) is None:
            raise InputError(f"no category has the id {category}")
        given = _box(entry)
        if found := self.images[image]:
            box = found[1](given)
            stated = _number(entry.get("area") or 0, "area")
            area = stated * _area(box) / _area(given) if stated > 0 and _area(given) else _area(box)
            is_crowd = str(entry.get("iscrowd")).lower() in ("1", "1.0", "true")
            found[0].annotations.append(
                Annotation(name, index, box, stated if stated > 0 and box == given else area, is_crowd)
            )


def _id(entry: dict[str, Any], key: str) -> str:
    """7, 7.0 and "7" are one id."""
    value = entry.get(key)
    if not isinstance(value, str | int | float) or value == "":
        raise InputError(f"it has no {key}")
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())


def _new_id(entry: dict[str, Any], known: dict[str, Any]) -> str:
    key = _id(entry, "id")
    if key in known:
        raise InputError("an earlier entry has the same id")
    known[key] = None
    return key


def _number(value: Any, what: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise InputError(f"its {what} holds {value!r}, which is not a finite number")


def _box(entry: dict[str, Any]) -> Box:
    box, polygons = entry.get("bbox"), entry.get("segmentation")
    if (
        not box
        and isinstance(polygons, list)
        and polygons
        and all(isinstance(p, list) and len(p) > 1 for p in polygons)
    ):
        xs, ys = ([_number(n, "segmentation") for polygon in polygons for n in polygon[axis::2]] for axis in (0, 1))
        return min(xs), min(ys), max(xs), max(ys)
    if not isinstance(box, list) or len(box) != 4:
        raise InputError(f"its bbox is {box!r}, and not [left, top, width, height]")
    left, top, width, height = (_number(number, "bbox") for number in box)
    if min(width, height) < 0:
        raise InputError(f"its bbox {box} has a negative width or height")
    return left, top, left + width, top + height


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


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
