"""Finds a YOLO set's classes and splits: in a YAML file, in Darknet's files, or in its folders' names."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from accel_detr.errors import InputError
from accel_detr.labels.builder import files_in, folders_in, split_lists_in
from accel_detr.labels.class_names import canonical
from accel_detr.labels.coco_layouts import split_named
from accel_detr.labels.parsing import as_id, shown
from accel_detr.labels.text_files import lines_of, lines_of_list, naming, read_bytes, read_json, start_of
from accel_detr.media.finding import ANNOTATED_SUFFIX, IMAGE_EXTENSIONS

MAX_YAML_BYTES = 10**6
YAML_SUFFIXES = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_MOST_CLASSES, _LONGEST_NAME = 100_000, 1000
#: YAML's aliases let a small file repeat a long value without end.
_LONGEST_PATH, _DEEPEST_PATH, _MOST_PATH_PARTS = 4096, 100, 20_000
_SPLIT_KEYS = ("train", "training", "val", "valid", "validation", "test")
#: Any other key may be a split. CVAT writes one for each of its subsets.
_OTHER_KEYS = ("path", "names", "nc", "download", "roboflow", "kpt_shape", "flip_idx", "classes", "backup", "results")
_NOTHING: tuple[Any, ...] = (None, "", "null", "~", [])


@dataclass
class Description:
    #: The YAML file, or else the list of classes.
    file: Path
    names: dict[str, str]
    #: Each split's folders and lists of images. None are left of a validation split that leads nowhere.
    sources: dict[str, list[Path]]
    #: The other files that were read or checked.
    used: set[Path] = field(default_factory=set)
    remarks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Pose labels have points after the box, which would otherwise be taken for a polygon.
    has_keypoints: bool = False
    #: Whether the user has named a folder, and not the YAML file.
    is_of_a_folder: bool = True
    #: Darknet's .data file, if that names the splits.
    data_file: Path | None = None


def describe(path: Path, as_released: bool = False) -> Description:
    """Return the description of a YAML file, or of a folder. A folder's lists of classes must agree."""
    if not path.is_dir():
        return replace(_from_yaml(path, as_released), is_of_a_folder=False)
    files, lists = yaml_files_in(path), name_lists_in(path)
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    if len(usual or files) > 1:
        first, second = (usual or files)[:2]
        raise InputError(f"{path} has {first.name} and {second.name}. Pass the one to use as --data.")
    if not files:
        return _from_name_lists(path, lists[:1] if as_released else lists, as_released)
    description = _from_yaml((usual or files)[0], as_released)
    for file in lists:
        if not as_released and file not in description.used:
            _check_agree(description, file)
    notes, ids = _label_studios_ids(description.file)
    if ids and not as_released:
        _check_same_names(description, notes, ids)
    return description


def yaml_files_in(folder: Path) -> list[Path]:
    return [
        file
        for file in files_in(folder, YAML_SUFFIXES, depth=0)
        if file.stem.lower() in ("data", "dataset") or re.search(r"(?im)^\W{0,9}(names|nc)\W{0,9}:", start_of(file))
    ]


def name_lists_in(folder: Path) -> list[Path]:
    """Return the files in a folder that list class names, the least deeply nested first."""
    found = [file for file in files_in(folder, NAME_LISTS, depth=2) if file.name.lower() in NAME_LISTS]
    others = [file for file in files_in(folder, ".names", depth=0) if file not in found]
    in_data_files = [settings.get("names", "") for settings in map(_darknet_settings, files_in(folder, ".data", 0))]
    named = [file for file in others if file.name in {PureWindowsPath(path).name for path in in_data_files}]
    found += named if found or named else others
    return sorted(found, key=lambda file: len(file.parts))


def _listed_names(file: Path) -> dict[str, str]:
    with naming(file):
        return {str(index): name for index, (_, name) in enumerate(lines_of(file, MAX_YAML_BYTES))}


def _darknet_settings(file: Path) -> dict[str, str]:
    pairs = [line.partition("=") for line in start_of(file).splitlines()]
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _check_agree(description: Description, file: Path) -> None:
    _check_same_names(description, file, _listed_names(file))


def _check_same_names(description: Description, file: Path, names: dict[str, str]) -> None:
    """Refuse a list of classes that gives a number another name."""
    for number, name in names.items():
        if canonical(description.names.get(number, name)) != canonical(name):
            fix = "Keep the right one only"
            if description.file.suffix.lower() in YAML_SUFFIXES:
                fix += ", or pass the YAML file as --data"
            raise InputError(
                f"{description.file} and {file} name different classes: {number} is "
                f"{shown(description.names[number])} or {shown(name)}. {fix}."
            )
    description.used.add(file)


def _from_name_lists(root: Path, lists: list[Path], as_released: bool) -> Description:
    if not lists:
        raise InputError(f"{root} has no data.yaml or classes.txt, which YOLO labels need for their classes' names.")
    description = Description(lists[0], _listed_names(lists[0]), {})
    for file in lists[1:]:
        _check_agree(description, file)
    if not as_released:
        _follow_label_studios_ids(description)
    description.sources = _found_sources(root, description, as_released)
    return description


def _label_studios_ids(beside: Path) -> tuple[Path, dict[str, str]]:
    """Return the path of Label Studio's notes.json, and the classes in it by their ids.

    There are none if it is absent or another tool's.
    """
    file = beside.with_name("notes.json")
    if not file.is_file():
        return file, {}
    try:
        return file, {as_id(one["id"]): str(one["name"]).strip() for one in read_json(file)["categories"]}
    except (KeyError, TypeError):
        return file, {}


def _follow_label_studios_ids(description: Description) -> None:
    """Use the class ids in Label Studio's notes.json, as its label files do.

    Its classes.txt may be in another order.
    """
    file, names = _label_studios_ids(description.file)
    if not names:
        return
    description.used.add(file)
    if names.items() <= description.names.items():
        return
    if set(names.values()) != set(description.names.values()):
        raise InputError(f"{description.file} and {file} name different classes. Keep the right one only.")
    description.remarks.append(f"{description.file} is in another order than the ids in {file}, which are used")
    description.names = names


def _found_sources(root: Path, description: Description, as_released: bool) -> dict[str, list[Path]]:
    """Return the splits that no YAML file names: from Darknet's .data file, from lists, or from folders."""
    folders = _split_folders(root)
    if as_released:
        return folders or {"train": [root]}
    data_files = [file for file in files_in(root, ".data", depth=0) if _darknet_settings(file).keys() & {*_SPLIT_KEYS}]
    if len(data_files) > 1:
        raise InputError(f"{data_files[0]} and {data_files[1]} both name splits. Keep the right one only.")
    for file in data_files:
        with naming(file):
            sources = _named_sources(root, _darknet_settings(file), description, drops_freely=True)
        if sources:
            description.used.add(file)
            description.data_file = file
            return sources
    lists = {split: [file] for split, file in split_lists_in(root).items()}
    for split in lists.keys() & folders.keys():
        _check_same_images(lists[split][0], folders[split])
        description.used.add(lists.pop(split)[0])
    return folders | lists or {"train": [root]}


def _check_same_images(file: Path, folders: list[Path]) -> None:
    with naming(file):
        listed = {PureWindowsPath(line.strip('"')).stem for _, line in lines_of_list(file)}
    if listed != {image.stem for folder in folders for image in images_in(folder)}:
        raise InputError(
            f"{file} lists other images than {folders[0]} holds. Name one in a data.yaml, or remove the list."
        )


def _split_folders(root: Path) -> dict[str, list[Path]]:
    """Return the folders like train/, images/train/ and obj_train_data/."""
    inner = [folder for parent in folders_in(root) if parent.name.lower() == "images" for folder in folders_in(parent)]
    sources: dict[str, list[Path]] = {}
    for folder in (*folders_in(root), *inner):
        split = split_named(folder.name)
        if split and any(images_in(folder)):
            sources.setdefault(split, []).append(folder)
    return sources


def images_in(folder: Path) -> Iterator[Path]:
    return (path for path in files_in(folder, IMAGE_EXTENSIONS) if not path.name.endswith(ANNOTATED_SUFFIX))


def _from_yaml(file: Path, as_released: bool) -> Description:
    description = Description(file, {}, {})
    with naming(file):
        settings = {str(key).lower(): value for key, value in _parsed(read_bytes(file, MAX_YAML_BYTES)).items()}
        _check_paths(settings)
        description.names = _names(settings, description)
        description.has_keypoints = "kpt_shape" in settings
        sources = _named_sources(file.parent, settings, description, drops_freely=as_released)
    if not any(sources.values()):
        found = _found_sources(file.parent, description, as_released)
        if not any(any(images_in(place)) or place.is_file() for places in found.values() for place in places):
            raise InputError(f"Cannot use {file}: its train and val lead to no images. Correct that file.")
        if any(settings.get(key) not in _NOTHING for key in _SPLIT_KEYS):
            description.remarks.append(f"The paths in {file} lead nowhere, so the folders beside it are used")
        sources |= found
    if "val" in sources and sources["val"] == sources.get("train"):  # Ultralytics insists on a val
        description.notes.append("Its val is the same as its train, and counts as none")
        del sources["val"]
    description.sources = sources
    return description


def _named_sources(
    folder: Path, settings: dict[str, Any], description: Description, drops_freely: bool
) -> dict[str, list[Path]]:
    """Return the splits that these settings name. Unless it `drops_freely`, all must have moved in the same way."""
    sources: dict[str, list[Path]] = {}
    dropped: dict[tuple[str, ...], str] = {}
    for key, entries in _split_entries(settings):
        found = [_locate(folder, settings, entry) for entry in entries]
        places = [one[0] for one in found if one]
        split = split_named(key) if key in _SPLIT_KEYS else key
        assert split is not None
        if key not in _SPLIT_KEYS:
            if len(places) == len(entries) and all(map(_may_hold_images, places)):
                sources[split] = places
            continue
        if places and None in found:
            raise InputError(f"its {key} has {entries[found.index(None)]}, which does not exist")
        if places and sources.get(split, places) not in (places, []):
            raise InputError(f"it names the split {split} twice, with different images")
        if places or split == "val":
            sources[split] = places or sources.get(split, [])
        else:
            description.notes.append(f"Its {key} leads nowhere")
        for entry, one in zip(entries, found, strict=True):
            if one and (one[1] or split != "test"):  # Roboflow leaves its ../test as it was, and moves the others
                dropped.setdefault(one[1], entry)
    moved = {parts: entry for parts, entry in dropped.items() if parts}
    if moved and not drops_freely:
        parts, entry = next(iter(moved.items()))
        if len(dropped) > 1:
            raise InputError(f"its path {entry} does not exist. Without {'/'.join(parts)}/ it would, unlike the others")
        description.remarks.append(
            f"{description.file}: {entry} does not exist, and is read without {'/'.join(parts)}/"
        )
    return sources


def _split_entries(settings: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for key, given in settings.items():
        entries = given if isinstance(given, list) else [given]
        if key in _SPLIT_KEYS:
            if given not in _NOTHING:
                yield key, entries
        elif key not in _OTHER_KEYS and not key.isdecimal() and entries and all(map(_may_be_a_path, entries)):
            yield key, entries


def _may_be_a_path(entry: Any) -> bool:
    return isinstance(entry, str) and 0 < len(entry) <= _LONGEST_PATH and entry.count("/") < _DEEPEST_PATH


def _may_hold_images(place: Path) -> bool:
    return place.suffix.lower() == ".txt" or any(images_in(place))


def _parsed(data: bytes) -> dict[Any, Any]:
    import yaml

    if data.count(b",") + data.count(b"\n") > 2 * _MOST_CLASSES:  # parsing takes a second for each 30,000
        raise InputError(f"it has more than {2 * _MOST_CLASSES:,} entries")
    try:
        settings = yaml.load(data, yaml.BaseLoader)  # all values stay text: a class may be called `no` or `1.10`
    except yaml.reader.ReaderError:
        raise InputError("it is not text in UTF-8, nor in UTF-16 with a byte-order mark; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise InputError(f"{where} is not valid YAML ({error.problem})") from None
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
    for _, entries in _split_entries(settings):
        for entry in entries:
            total += in_root + parts_in(entry)
            if total > _MOST_PATH_PARTS:
                raise InputError(f"its paths have more than {_MOST_PATH_PARTS:,} parts in all; list images in a .txt")


def _names(settings: dict[str, Any], description: Description) -> dict[str, str]:
    names, count = settings.get("names"), as_id(settings.get("nc"))
    stated = int(count) if re.fullmatch("[0-9]{1,6}", count) else None
    # Entries that are not indented stand beside `names`.
    names = names or {key: value for key, value in settings.items() if key.isdecimal()}
    if not names or isinstance(names, str):
        return _names_elsewhere(settings, description, stated)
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


def _names_elsewhere(settings: dict[str, Any], description: Description, count: int | None) -> dict[str, str]:
    """Return the names in the list that the YAML file names or lies beside, or else the classes' numbers."""
    folder, named = description.file.parent, settings.get("names")
    if named:
        found = _locate(folder, settings, named)
        files = [found[0]] if found else []
    else:
        files = name_lists_in(folder)
    if files:
        description.used.add(files[0])
        description.notes.append(f"Its classes are in {files[0].name}")
        return _listed_names(files[0])
    if named or not count or count > _MOST_CLASSES:
        raise InputError("it needs names, as a list such as [cat, dog] or as a map such as {0: cat, 1: dog}")
    description.remarks.append(f"{description.file} has no names, so its classes are called by their numbers")
    return {str(index): str(index) for index in range(count)}


def _locate(folder: Path, settings: dict[str, Any], entry: Any) -> tuple[Path, tuple[str, ...]] | None:
    """Return where a path leads, and the folders that had to be dropped from its start for that.

    Paths were written for another machine or another working folder. Dropping `path` or `..` does not count.
    """
    root = settings.get("path", "")
    if not isinstance(entry, str) or not isinstance(root, str):
        raise InputError("its path, train, val and test must be paths, or lists of paths")
    entry, root = (os.path.expanduser(text.strip().replace("\\", "/")) for text in (entry, root))
    if entry in _NOTHING:
        return None
    in_root, in_entry = ([part for part in text.split("/") if part not in ("", ".")] for text in (root, entry))
    parts = [*in_root, *in_entry]
    # The part that names the split must stay, or another split's images could be taken for this one's.
    last = max((index for index, part in enumerate(parts) if split_named(part)), default=len(parts) - 1)
    starts = [start for start in range(max(last, len(in_root)) + 1) if ".." not in parts[start:]]
    other = {"val": "valid", "valid": "val"}
    inside = [
        (folder.joinpath(*spelling[start:]), tuple(part for part in parts[len(in_root) : start] if part != ".."))
        for spelling in (parts, [other.get(part, part) for part in parts])
        for start in starts
    ]
    literal: tuple[Path, tuple[str, ...]] = (folder / root / entry, ())
    places = [*inside, literal] if "roboflow" in settings else [literal, *inside, (folder / entry, ())]
    return next(((Path(os.path.normpath(place)), lost) for place, lost in places if os.path.exists(place)), None)
