"""Reads YOLO labels as Ultralytics, Roboflow, CVAT and Label Studio write them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accel_detr.data.finding import ANNOTATED_SUFFIX, IMAGE_EXTENSIONS
from accel_detr.data.images import read_header
from accel_detr.data.labels.collecting import Collector, Listings, Part, files_in, folders_in
from accel_detr.data.labels.dataset import Box, LabelledImage, LabelledSet, OnFault
from accel_detr.data.labels.documents import check_names, lines_of, lines_of_list, naming, read_text
from accel_detr.data.labels.layouts import find_image, split_named
from accel_detr.data.labels.values import as_id, finite, shown
from accel_detr.errors import InputError

MAX_YAML_BYTES = 10**6
YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_MOST_CLASSES, _LONGEST_NAME = 100_000, 1000
#: YAML's aliases let a small file repeat a long value without end.
_LONGEST_PATH, _DEEPEST_PATH, _MOST_PATH_PARTS = 4096, 100, 20_000
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_MOST_OBJECTS, _LONGEST_NUMBER = 100_000, 100


@dataclass(frozen=True)
class _Description:
    file: Path
    names: dict[str, str]
    remarks: list[str]
    #: Pose labels have points after the box, which would otherwise be taken for a polygon.
    has_keypoints: bool = False


def parts_of(path: Path) -> dict[str, Part] | None:
    """Of a YAML file, or of a folder with one or with a list of class names."""
    file = path if path.suffix.lower() in YAML_SUFFIXES and not path.is_dir() else _yaml_in(path)
    if file:
        description, sources = _from_yaml(file)
    elif not _has_xml_only(path) and (file := _name_list_in(path)):
        description, sources = _Description(file, *_listed_names(file)), _usual_sources(path)
    else:
        return None
    return {
        split: Part(file, partial(_read, description, places) if places else partial(_refuse_validation, file))
        for split, places in sources.items()
    }


def _refuse_validation(file: Path, _: OnFault) -> LabelledSet:
    """Or the training images would pass for the only ones, and be scored."""
    raise InputError(f"The val of {file} leads to no images. Correct that line, or remove it if there are none.")


def _yaml_in(folder: Path) -> Path | None:
    files = list(files_in(folder, YAML_SUFFIXES, depth=0))
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    files = usual or [file for file in files if re.search(rb"(?im)^\W*(names|nc)\W*:", _start_of(file))]
    if len(files) > 1:
        raise InputError(f"{folder} has {files[0].name} and {files[1].name}. Pass the one to use as --data.")
    return files[0] if files else None


def _has_xml_only(folder: Path) -> bool:
    """Pascal VOC folders often have a classes.txt too."""
    stems = {file.stem for file in files_in(folder, ".xml")}
    return bool(stems) and not any(file.stem in stems for file in files_in(folder, ".txt"))


def _start_of(file: Path) -> bytes:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return b""
    with file.open("rb") as opened:
        return opened.read(MAX_YAML_BYTES)


def _name_list_in(folder: Path) -> Path | None:
    found = [file for file in files_in(folder, _NAME_LISTS, depth=2) if file.name.lower() in _NAME_LISTS]
    if len({tuple(_listed_names(file)[0].values()) for file in found}) > 1:
        raise InputError(f"{found[0]} and other lists in {folder} name different classes. Keep the right one only.")
    return min(found, key=lambda file: len(file.parts), default=None)


def _listed_names(file: Path) -> tuple[dict[str, str], list[str]]:
    with naming(file):
        names, encoding = [name for _, name in lines_of(file, MAX_YAML_BYTES)], read_text(file).encoding
    return {str(index): name for index, name in enumerate(names)}, check_names(file, encoding, names)


def _from_yaml(file: Path) -> tuple[_Description, dict[str, list[Path]]]:
    with naming(file):
        text, encoding = read_text(file, MAX_YAML_BYTES)
        settings = {str(key).lower(): value for key, value in _parsed(text).items()}
        _check_paths(settings)
        names = _names(file.parent, settings)
        sources: dict[str, list[Path]] = {}
        for key in _SPLIT_KEYS:
            given = settings.get(key) or []
            entries = given if isinstance(given, list) else [given]
            places = [_locate(file.parent, settings, entry) for entry in entries]
            if any(places) and not all(places):
                raise InputError(f"its {key} has {entries[places.index(None)]}, which does not exist")
            if any(places):
                sources.setdefault(split_named(key) or key, list(filter(None, places)))
        if not sources and not (sources := _usual_sources(file.parent)):
            raise InputError("its train and val lead to no images")
        if any(settings.get(key) not in (None, "", "null", "~", []) for key in ("val", "valid", "validation")):
            sources.setdefault("val", [])
        if "val" in sources and sources["val"] == sources.get("train"):  # Ultralytics insists on a val
            del sources["val"]
    return _Description(file, names, check_names(file, encoding, names.values()), "kpt_shape" in settings), sources


def _parsed(text: str) -> dict[Any, Any]:
    import yaml

    if text.count(",") + text.count("\n") > 2 * _MOST_CLASSES:  # parsing takes a second for each 30,000
        raise InputError(f"it has more than {2 * _MOST_CLASSES:,} entries")
    try:
        settings = yaml.load(text, yaml.BaseLoader)  # all values stay text: a class may be called `no` or `1.10`
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "it"
        raise InputError(f"{where} is not valid YAML ({getattr(error, 'problem', None) or 'not text'})") from None
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    if not isinstance(settings, dict):
        raise InputError("it needs the keys names, train and val")
    return settings


def _check_paths(settings: dict[str, Any]) -> None:
    """Refuse paths that are too long or too many to look for."""

    def parts_in(path: Any) -> int:
        if not isinstance(path, str):
            return 1
        parts = path.count("/") + path.count("\\") + 1
        if len(path) > _LONGEST_PATH or parts > _DEEPEST_PATH:
            raise InputError(f"it has a path of more than {_LONGEST_PATH:,} letters or {_DEEPEST_PATH} folders")
        return parts

    parts_in(settings.get("names"))
    in_root, total = parts_in(settings.get("path")), 0
    for key in _SPLIT_KEYS:
        given = settings.get(key) or []
        for entry in given if isinstance(given, list) else [given]:
            total += in_root + parts_in(entry)
            if total > _MOST_PATH_PARTS:
                raise InputError(f"its paths have more than {_MOST_PATH_PARTS:,} parts in all; list images in a .txt")


def _names(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    names, count = settings.get("names"), as_id(settings.get("nc"))
    stated = int(count) if re.fullmatch("[0-9]{1,6}", count) else None
    if not names or isinstance(names, str):
        if listed := _locate(folder, settings, names) if names else _name_list_in(folder):
            return _listed_names(listed)[0]
        if names or not stated or stated > _MOST_CLASSES:
            raise InputError("it needs names, as a list such as [cat, dog] or as a map such as {0: cat, 1: dog}")
        return {str(index): str(index) for index in range(stated)}
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if len(pairs) > _MOST_CLASSES:
        raise InputError(f"it has more than {_MOST_CLASSES:,} names")
    for key, name in pairs:
        if isinstance(name, str) and max(len(name), len(as_id(key))) > _LONGEST_NAME:
            raise InputError(f"its names have {shown(key)}: {shown(name)}, of more than {_LONGEST_NAME:,} letters")
        if not (as_id(key).isdecimal() and isinstance(name, str) and name.strip()):
            raise InputError(f"its names have {shown(key)}: {shown(name)}, and need a number and a name")
    if isinstance(names, list) and stated not in (None, len(names)):
        raise InputError(f"its nc is {stated}, but it has {len(names)} names")
    return {as_id(key).lstrip("0") or "0": name.strip() for key, name in pairs}


def _locate(folder: Path, settings: dict[str, Any], entry: Any) -> Path | None:
    """Paths were written for another machine or another working folder, so leading parts are dropped one by one."""
    if not isinstance(entry, str) or not isinstance(root := settings.get("path", ""), str):
        raise InputError("its path, train, val and test must be paths, or lists of paths")
    entry, root = (os.path.expanduser(text.strip().replace("\\", "/")) for text in (entry, root))
    if entry in ("", "null", "~"):
        return None
    literal, parts = folder / root / entry, [part for part in f"{root}/{entry}".split("/") if part not in ("", ".")]
    # The part that names the split must stay, or another split's images could be taken for this one's.
    last = max((index for index, part in enumerate(parts) if split_named(part)), default=len(parts) - 1)
    last = max(last, len(parts) - len(Path(entry).parts))
    inside = [folder.joinpath(*parts[start:]) for start in range(last + 1) if ".." not in parts[start:]]
    other = {"val": "valid", "valid": "val"}
    inside += [folder.joinpath(*(other.get(part, part) for part in p.relative_to(folder).parts)) for p in inside]
    places = [*inside, literal] if "roboflow" in settings else [literal, *inside, folder / entry]
    return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)


def _usual_sources(root: Path) -> dict[str, list[Path]]:
    """train/, images/train/ or obj_train_data/; or else all images there are."""
    inner = [folder for parent in folders_in(root) if parent.name.lower() == "images" for folder in folders_in(parent)]
    sources: dict[str, list[Path]] = {}
    for folder in (*folders_in(root), *inner):
        if (split := split_named(folder.name)) and any(_images_in(folder)):
            sources.setdefault(split, []).append(folder)
    return sources or ({"train": [root]} if any(_images_in(root)) else {})


def _images_in(folder: Path) -> Iterator[Path]:
    return (path for path in files_in(folder, IMAGE_EXTENSIONS) if not path.name.endswith(ANNOTATED_SUFFIX))


def _read(description: _Description, sources: list[Path], on_fault: OnFault) -> LabelledSet:
    collector, listings = Collector(description.file, on_fault, description.names), Listings()
    collector.remarks += description.remarks
    used: dict[Path, Path] = {}
    for path in dict.fromkeys(path for source in sources for path in _images_of(source, description, collector)):
        candidates = (listings.find(folder, [f"{path.stem}.txt"]) for folder in _label_folders(path.parent))
        file = next(filter(None, candidates), None)
        with collector.entry(str(file or path)):
            if file and used.setdefault(file, path) != path:
                raise InputError(f"it could belong to {used[file].name} or to {path.name}")
            image = LabelledImage(str(path), read_header(path).size)
            lines = lines_of(file) if file else []
            if len(lines) > _MOST_OBJECTS:
                raise InputError(f"it has more than {_MOST_OBJECTS:,} objects for one image")
            for number, line in lines:
                with collector.entry(entry := f"{file}: line {number}"):
                    if not line.startswith("#"):
                        collector.add(image, entry, *_object(line, image.size, description))
            collector.images.append(image)
            if not file:
                collector.remark("{} images, such as {}, have no label file, and count as background", path)
    if not used:
        raise InputError(
            f"No image of {sources[0]} has a label file. Those of images/a.jpg belong in labels/a.txt, or beside it."
        )
    if all(source.is_dir() for source in sources):
        files = (file for folder in {file.parent for file in used} for file in files_in(folder, ".txt", depth=0))
        for file in sorted(set(files) - used.keys()):
            if not re.match(r"(?i)classes|readme|(train|valid|val|test)\.txt", file.name):
                collector.remark("{} label files, such as {}, have no image, and are left out", file)
    return collector.finish()


def _images_of(source: Path, description: _Description, collector: Collector) -> Iterator[Path]:
    if source.is_dir():
        yield from _images_in(source)
        return
    with naming(source):
        lines = lines_of_list(source)
    for number, line in lines:
        path = find_image([source.parent, description.file.parent], line.strip('"'))
        with collector.entry(f"{source}: line {number}"):
            if not (path or line.startswith("#")):
                raise InputError(f"there is no image {line[:300]}")
        yield from [Path(os.path.normpath(path))] if path else []


def _label_folders(images: Path) -> Iterator[Path]:
    parts = Path(os.path.abspath(images)).parts if ".." in images.parts or not images.parts else images.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages"):
            yield from (Path(*parts[:index], name, *parts[index + 1 :]) for name in ("labels", "Labels", "LABELS"))
            break
    yield from (images, images / "labels")


def _object(line: str, size: tuple[int, int], description: _Description) -> tuple[str, Box]:
    words = re.split(r"[\s;]+", line.strip(";,"))
    has_decimal_commas = len(words) > 4 and not any(word.strip(",") != word for word in words)
    words = [word.replace(",", ".") for word in words] if has_decimal_commas else re.findall(r"[^\s;,]+", line)
    if any(len(word) > _LONGEST_NUMBER for word in words):
        raise InputError(f"it is {shown(line)}, with a number of more than {_LONGEST_NUMBER} digits")
    count = len(words) - 1
    is_box = count in (4, 5) or (description.has_keypoints and count > 4)  # a fifth number is a score or a track
    if not (is_box or (count >= 6 and count % 2 == 0)):
        raise InputError(f"it is {shown(line)}, and not a class with four numbers or with a polygon's points")
    if (name := description.names.get(re.sub(r"^0*(\d+)(\.0*)?$", r"\1", words[0]))) is None:
        raise InputError(f"its class {shown(words[0])} is not among the numbers of {description.file.name}")
    numbers = [finite(word, "box") for word in words[1 : 5 if is_box else None]]
    if max(map(abs, numbers)) > 2:
        raise InputError(f"it has {max(numbers, key=abs):g}, but YOLO's numbers are fractions of the image's size")
    if is_box:
        x, y, width, height = numbers
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        box = min(numbers[0::2]), min(numbers[1::2]), max(numbers[0::2]), max(numbers[1::2])
    return name, (box[0] * size[0], box[1] * size[1], box[2] * size[0], box[3] * size[1])
