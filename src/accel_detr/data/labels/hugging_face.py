"""Reads Hugging Face data sets that have an `objects` column."""

import hashlib
import io
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from accel_detr.data.images import read_header
from accel_detr.data.labels.collecting import Collector, Part, files_in
from accel_detr.data.labels.dataset import LabelledImage, LabelledSet, OnFault
from accel_detr.data.labels.layouts import split_named
from accel_detr.data.labels.values import as_id, finite, is_set, shown
from accel_detr.errors import AccelDetrError, InputError, one_line

BOX_FORMATS = ("xywh", "xyxy", "cxcywh", "yxyx")
_BOXES = ("bbox", "bboxes", "box", "boxes")
_CLASSES = ("category", "categories", "label", "labels", "category_id", "class", "classes")
_FLAGS = (("iscrowd", "is_crowd"), ("difficult", "is_difficult", "ignore"))
_SAVED = ("dataset_dict.json", "state.json")


class _Object(NamedTuple):
    image: LabelledImage
    entry: str
    name: str
    numbers: list[float]
    is_crowd: bool
    is_ignored: bool


def is_saved(folder: Path) -> bool:
    """By `save_to_disk`."""
    return any((folder / name).is_file() for name in _SAVED) and any(files_in(folder, ".arrow", depth=1))


def is_hub_id(path: Path) -> bool:
    """`owner/name`, or `owner/name:configuration`."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", path.as_posix())) and not os.path.lexists(path.parts[0])


def parts_of(path: Path, box_format: str | None = None) -> dict[str, Part] | None:
    if box_format not in (None, *BOX_FORMATS):
        raise InputError(f"box_format must be one of {', '.join(BOX_FORMATS)}, not {box_format!r}.")
    if not (is_saved(path) or is_hub_id(path) or any(files_in(path, (".parquet", "metadata.jsonl"), depth=2))):
        return None
    chosen = [box_format]  # what one split has shown holds for the others
    parts: dict[str, Part] = {}
    for name, table in (tables := _load(path)).items():
        source = Path(f"{path}[{name}]")
        split = split_named(name) or ("train" if len(tables) == 1 else "val" if name in ("dev", "eval") else name)
        parts.setdefault(split, Part(source, partial(_read, source, table, chosen)))
    return parts


def _load(path: Path) -> dict[str, Any]:
    what = "does not exist as a folder" if is_hub_id(path) else "is a Hugging Face data set"
    try:
        import datasets
    except ImportError:
        raise AccelDetrError(
            f"{path} {what}. To read Hugging Face data sets: pip install 'accel-detr[datasets]'"
        ) from None
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise AccelDetrError("Before version 4, datasets may run a data set's own code: pip install -U datasets")
    name, _, configuration = path.as_posix().partition(":") if is_hub_id(path) else (str(path.absolute()), "", "")
    try:
        loaded = datasets.load_from_disk(name) if is_saved(path) else datasets.load_dataset(name, configuration or None)
    except Exception as error:  # of the hub, of Arrow and of each file format
        cause = one_line(error.__cause__ or error)[:300]
        raise InputError(f"{path} {what}, and datasets cannot load it ({cause}). Check the path or the id.") from None
    return {str(name): table for name, table in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}


def _read(source: Path, table: Any, chosen: list[str | None], on_fault: OnFault) -> LabelledSet:
    import datasets

    columns = [name for name, feature in table.features.items() if isinstance(feature, datasets.Image)]
    column = "image" if "image" in columns else next(iter(columns), None)
    fields = _inner(table.features.get("objects"))
    boxes, classes = (next((n for n in names if n in fields), None) for names in (_BOXES, _CLASSES))
    if not (column and boxes and classes):
        raise InputError(
            f"{source} has the columns {', '.join(table.features)}. It needs one of images, and one called objects "
            "with bbox and category in it."
        )
    names = getattr(getattr(fields[classes], "feature", fields[classes]), "names", [])
    class_ids = {str(index): name.strip() for index, name in enumerate(names)}
    collector, objects = Collector(source, on_fault, class_ids), []
    rows = table.select_columns([column, "objects"]).cast_column(column, datasets.Image(decode=False)).with_format(None)
    for number, row in enumerate(rows):
        with collector.entry(f"{source}: row {number}"):
            path = _file_of(row[column], Path(datasets.config.HF_DATASETS_CACHE, "accel_detr"), number)
            image = LabelledImage(path, read_header(path).size)
            for index, given in enumerate(_objects_of(row["objects"], boxes, classes)):
                with collector.entry(entry := f"{source}: row {number}, object {index}"):
                    flags = (any(is_set(given.get(key)) for key in keys) for keys in _FLAGS)
                    name = _name(given[classes], class_ids)
                    objects.append(_Object(image, entry, name, _numbers(given[boxes]), *flags))
            collector.images.append(image)
    for thing, box in zip(objects, _corners(source, objects, chosen) if objects else [], strict=True):
        with collector.entry(thing.entry):
            collector.add(thing.image, thing.entry, thing.name, tuple(box), thing.is_crowd, thing.is_ignored)
    return collector.finish()


def _inner(feature: Any) -> dict[str, Any]:
    feature = getattr(feature, "feature", feature)
    return feature if isinstance(feature, dict) else {}


def _objects_of(objects: Any, boxes: str, classes: str) -> Iterator[dict[str, Any]]:
    """Some sets have a list of objects, and others a list for each of their fields."""
    if not isinstance(objects, dict):
        yield from filter(None, objects or [])
        return
    lists = {key: value or [] for key, value in objects.items() if isinstance(value, list | None)}
    if len({len(lists.get(key, ())) for key in (boxes, classes)}) > 1 or boxes not in lists:
        raise InputError(f"its {boxes} and {classes} are not two lists of one length")
    for index in range(len(lists[boxes])):
        yield {key: values[index] for key, values in lists.items() if index < len(values)}


def _name(value: Any, class_ids: dict[str, str]) -> str:
    if not (name := class_ids.get(as_id(value)) if class_ids else as_id(value)):
        raise InputError(f"its class is {shown(value)}, which has no name")
    return name


def _numbers(box: Any) -> list[float]:
    if not isinstance(box, list) or len(box) != 4:
        raise InputError(f"its box is {shown(box)}, and not four numbers")
    return [finite(number, "box") for number in box]


def _file_of(image: dict[str, Any] | None, cache: Path, row: int) -> str:
    """Pictures that lie inside the table are unpacked once, into datasets' own cache."""
    if not (data := (image or {}).get("bytes")):
        if not os.path.isfile(path := (image or {}).get("path") or ""):
            raise InputError(f"its image {shown(path)} is neither in the table nor a file here")
        return path
    read_header(data)
    name = re.sub(r"[^\w.-]", "_", os.path.basename((image or {}).get("path") or ""))[-60:].lstrip(".")
    name = name or f"row-{row}.{(Image.open(io.BytesIO(data)).format or 'img').lower()}"
    file = cache / hashlib.sha256(data).hexdigest()[:24] / name
    if not (file.is_file() and file.stat().st_size == len(data)):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            (scratch := file.with_name(f".{os.getpid()}")).write_bytes(data)
            scratch.replace(file)
        except OSError as error:
            raise AccelDetrError(f"Cannot write {file} ({one_line(error)}). Set HF_DATASETS_CACHE.") from None
    return str(file)


def _corners(source: Path, objects: list[_Object], chosen: list[str | None]) -> list[Any]:
    """A convention is ruled out by the boxes that it would turn inside out, or put over the picture's edge."""
    numbers, sizes = np.array([thing.numbers for thing in objects]), np.array([thing.image.size for thing in objects])
    are_fractions = np.quantile(numbers.max(1), 0.99) <= 1.5
    first, second, unit = numbers[:, :2], numbers[:, 2:], np.tile(sizes, 2) if are_fractions else 1
    readings = {
        "xywh": np.hstack([first, first + second]) * unit,
        "xyxy": numbers * unit,
        "cxcywh": np.hstack([first - second / 2, first + second / 2]) * unit,
        "yxyx": numbers[:, [1, 0, 3, 2]] * unit,
    }
    if not chosen[0]:

        def misfits(corners: np.ndarray) -> int:
            low, high, slack = corners[:, :2], corners[:, 2:], 1 + sizes / 100
            return int(((high < low) | (low < -slack) | (high > sizes + slack)).any(1).sum())

        # Only TensorFlow's sets put y first, and they are in fractions.
        counts = {name: misfits(boxes) for name, boxes in readings.items() if are_fractions or name != "yxyx"}
        possible = [name for name, count in counts.items() if count < max(3, len(objects) / 20)]
        if len(possible) != 1 or counts[possible[0]] > len(objects) / 100:
            choices = " or ".join(possible if len(possible) > 1 else counts)
            raise InputError(
                f"The boxes of {source}, such as {objects[0].numbers}, could be {choices}. "
                "Look at the data set's card, and pass --box-format."
            )
        chosen[0] = possible[0]
    return readings[str(chosen[0])].tolist()
