"""Reads Hugging Face data sets that have an `objects` column."""

import contextlib
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from accel_detr.errors import AccelDetrError, InputError, one_line
from accel_detr.labels.builder import SPLIT_NAMES, Collector, Layout, Part, files_in
from accel_detr.labels.coco_layouts import split_named
from accel_detr.labels.dataset import LabelledImage, LabelledSet, OnFault, Reading
from accel_detr.labels.geometry import Move, to_upright
from accel_detr.labels.parsing import as_id, finite, is_set, shown
from accel_detr.labels.text_files import MAX_BYTES, lines_of, naming, start_of
from accel_detr.media.images import read_header

BOX_FORMATS = ("xywh", "xyxy", "cxcywh", "yxyx")
_BOXES = ("bbox", "bboxes", "box", "boxes")
_CLASSES = ("category", "categories", "label", "labels", "category_id", "class", "classes")
_FLAGS = (("iscrowd", "is_crowd"), ("difficult", "is_difficult", "ignore"))
_METADATA = "metadata.jsonl"
_SAVED = ("dataset_dict.json", "state.json")


class _Object(NamedTuple):
    image: LabelledImage
    entry: str
    name: str
    numbers: list[float]
    #: The size of the picture that it was drawn on, and what moves it to the upright one.
    seen: tuple[int, int]
    moved: Move
    is_crowd: bool
    is_ignored: bool


class _Row(NamedTuple):
    entry: str
    #: A dict with the picture's bytes, its path or both.
    image: dict[str, Any] | None
    objects: Any


class _Table(NamedTuple):
    rows: Iterable[_Row]
    #: The names of the classes, where rows have their numbers.
    names: Sequence[str] = ()
    #: Where pictures that lie inside the table are unpacked.
    cache: Path = Path()


def is_saved(folder: Path) -> bool:
    """Tell whether the folder holds a data set that `save_to_disk` wrote."""
    return any((folder / name).is_file() for name in _SAVED) and any(files_in(folder, ".arrow", depth=1))


def is_hub_id(path: Path) -> bool:
    """Tell whether the path has the form `owner/name` or `owner/name:configuration`, and `owner` is no local path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", path.as_posix())) and not os.path.lexists(path.parts[0])


def recognise(folder: Path, files: list[Path]) -> bool:
    return is_saved(folder) or any(files_in(folder, (".parquet", _METADATA), depth=2))


def _pictures_of(table: Callable[[], _Table]) -> list[str]:
    """Return the pictures that are files. Those inside the table are not unpacked for this."""
    paths = []
    with contextlib.suppress(InputError):  # that is for the reader of this split to say
        for row in table().rows:
            image = row.image or {}
            if image.get("bytes"):
                break  # the rest are inside it too
            if image.get("path"):
                paths.append(image["path"])
    return paths


def layout_of(path: Path, reading: Reading) -> Layout:
    if reading.box_format not in (None, *BOX_FORMATS):
        raise InputError(f"box_format must be one of {', '.join(BOX_FORMATS)}, not {reading.box_format!r}.")
    is_plain_folder = path.is_dir() and not is_saved(path) and not any(files_in(path, ".parquet", depth=2))
    has_card = "dataset_info" in start_of(path / "README.md")  # which may name the classes
    if is_plain_folder and not has_card:
        tables = {name: partial(_Table, rows) for name, rows in _rows_of_folder(path).items()}
    else:
        tables = {name: partial(_from_datasets, Path(f"{path}[{name}]"), table) for name, table in _load(path).items()}

    chosen = [reading.box_format]  # what one split has shown holds for the others
    parts: dict[str, Part] = {}
    # A split with a usual name comes before one that only has such a word in its name.
    for name in sorted(tables, key=lambda name: name not in SPLIT_NAMES):
        split = split_named(name) or ("val" if name in ("dev", "eval") else name)
        if len(tables) == 1 and split not in SPLIT_NAMES:
            split = "train"
        source = Path(f"{path}[{name}]")
        read = partial(_read, source, tables[name], reading, chosen)
        parts[name if split in parts else split] = Part(
            source, read, f"its table {name}", partial(_pictures_of, tables[name])
        )
    return Layout(parts, lambda file: file.name.lower().endswith((".parquet", _METADATA, *_SAVED, "dataset_info.json")))


def _rows_of_folder(root: Path) -> dict[str, list[_Row]]:
    """Return the rows of each split in a folder of images. `datasets` takes any word in a file's name for a split."""
    splits: dict[str, list[_Row]] = {}
    for file in files_in(root, _METADATA):
        with naming(file):
            lines = lines_of(file, MAX_BYTES)
        for number, line in lines:
            try:
                row = json.loads(line)
                image = Path(os.path.normpath(file.parent / row["file_name"].replace("\\", "/")))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise InputError(f"{file}: line {number} is not JSON with a file_name. Correct that line.") from None
            folders = image.parent.relative_to(root).parts if image.is_relative_to(root) else ()
            named = [folder for folder in folders if split_named(folder) or folder in ("dev", "eval")]
            splits.setdefault(named[0] if named else "train", []).append(
                _Row(f"{file}: line {number}", {"path": str(image)}, row.get("objects"))
            )
    if not any(row.objects is not None for rows in splits.values() for row in rows):
        raise InputError(f"{root} has no {_METADATA} with objects. Each line needs them, with bbox and category.")
    return splits


def _load(path: Path) -> dict[str, Any]:
    what = "does not exist as a folder" if is_hub_id(path) else "is a Hugging Face data set"
    try:
        import datasets
    except ImportError:
        raise AccelDetrError(
            f"{path} {what}. To read Hugging Face data sets, run in the checkout: pip install '.[datasets]'"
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


def _from_datasets(source: Path, table: Any) -> _Table:
    import datasets

    columns = [name for name, feature in table.features.items() if isinstance(feature, datasets.Image)]
    column = "image" if "image" in columns else next(iter(columns), None)
    fields = _inner(table.features.get("objects"))
    boxes, classes = _keys_in(fields)
    if not (column and boxes in fields and classes in fields):
        raise InputError(
            f"{source} has the columns {', '.join(table.features)}. It needs one of images, and one called objects "
            "with bbox and category in it."
        )
    plain = (
        table.select_columns([column, "objects"]).cast_column(column, datasets.Image(decode=False)).with_format(None)
    )
    rows = (_Row(f"{source}: row {number}", row[column], row["objects"]) for number, row in enumerate(plain))
    names = getattr(getattr(fields[classes], "feature", fields[classes]), "names", [])
    return _Table(rows, names, Path(datasets.config.HF_DATASETS_CACHE, "accel_detr"))


def _keys_in(fields: Container[str]) -> tuple[str, str]:
    """Return the keys of the boxes and of the classes."""
    boxes, classes = (next((key for key in keys if key in fields), keys[0]) for keys in (_BOXES, _CLASSES))
    return boxes, classes


def _read(
    source: Path, load: Callable[[], _Table], reading: Reading, chosen: list[str | None], on_fault: OnFault
) -> LabelledSet:
    table = load()
    class_ids = {str(index): name.strip() for index, name in enumerate(table.names)}
    collector, objects = Collector(source, on_fault, reading, class_ids), []
    for number, row in enumerate(table.rows):
        with collector.entry(row.entry):
            path = _file_of(row.image, table.cache, number)
            header = read_header(path)
            image = LabelledImage(path, header.size)
            moved = to_upright(path, header, 0, 0, collector)
            is_turned = reading.boxes_on == "stored" and header.orientation > 4
            seen = (header.size[1], header.size[0]) if is_turned else header.size
            for index, given in enumerate(_objects_of(row.objects)):
                entry = f"{row.entry}, object {index}"
                with collector.entry(entry):
                    boxes, classes = _keys_in(given)
                    flags = (any(is_set(given.get(key)) for key in keys) for keys in _FLAGS)
                    name = _name(given.get(classes), class_ids)
                    objects.append(_Object(image, entry, name, _numbers(given.get(boxes)), seen, moved, *flags))
            collector.images.append(image)
    for thing, box in zip(objects, _corners(source, objects, chosen) if objects else [], strict=True):
        with collector.entry(thing.entry):
            collector.add(
                thing.image, thing.entry, thing.name, thing.moved(tuple(box)), thing.is_crowd, thing.is_ignored
            )
    return collector.finish()


def _inner(feature: Any) -> dict[str, Any]:
    feature = getattr(feature, "feature", feature)
    return feature if isinstance(feature, dict) else {}


def _objects_of(objects: Any) -> Iterator[dict[str, Any]]:
    """Yield each object of a row as a dict. Some sets have a list of objects, and others a list for each field."""
    if not isinstance(objects, dict):
        if not isinstance(objects, list | None) or not all(isinstance(one, dict | None) for one in objects or []):
            raise InputError(f"its objects are {shown(objects)}, and not a list or a table of them")
        yield from filter(None, objects or [])
        return
    boxes, classes = _keys_in(objects)
    lists = {key: value or [] for key, value in objects.items() if isinstance(value, list | None)}
    if len({len(lists.get(key, ())) for key in (boxes, classes)}) > 1 or boxes not in lists:
        raise InputError(f"its {boxes} and {classes} are not two lists of one length")
    for index in range(len(lists[boxes])):
        yield {key: values[index] for key, values in lists.items() if index < len(values)}


def _name(value: Any, class_ids: dict[str, str]) -> str:
    name = class_ids.get(as_id(value)) if class_ids else as_id(value)
    if not name:
        raise InputError(f"its class is {shown(value)}, which has no name")
    return name


def _numbers(box: Any) -> list[float]:
    if not isinstance(box, list) or len(box) != 4:
        raise InputError(f"its box is {shown(box)}, and not four numbers")
    return [finite(number, "box") for number in box]


def _file_of(image: dict[str, Any] | None, cache: Path, row: int) -> str:
    """Return the path of a row's image.

    Pictures that lie inside the table are unpacked once, into datasets' own cache.
    """
    data = (image or {}).get("bytes")
    if not data:
        path = (image or {}).get("path") or ""
        if not os.path.isfile(path):
            raise InputError(f"its image {shown(path)} is neither in the table nor a file here")
        return path
    read_header(data)
    name = re.sub(r"[^\w.-]", "_", os.path.basename((image or {}).get("path") or ""))[-60:].lstrip(".")
    name = name or f"row-{row}.{(Image.open(io.BytesIO(data)).format or 'img').lower()}"
    file = cache / hashlib.sha256(data).hexdigest()[:24] / name
    if not (file.is_file() and file.stat().st_size == len(data)):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            scratch = file.with_name(f".{os.getpid()}")
            scratch.write_bytes(data)
            scratch.replace(file)
        except OSError as error:
            raise AccelDetrError(f"Cannot write {file} ({one_line(error)}). Set HF_DATASETS_CACHE.") from None
    return str(file)


def _corners(source: Path, objects: list[_Object], chosen: list[str | None]) -> list[Any]:
    """Return the objects' corners in pixels, inferring the box format into `chosen[0]` if that is not set.

    A format is ruled out by the boxes that it would turn inside out, or put over the picture's edge.
    """
    numbers, sizes = np.array([thing.numbers for thing in objects]), np.array([thing.seen for thing in objects])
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
