"""Reads Pascal VOC labels, also as LabelImg, CVAT and Roboflow write them."""

import codecs
import math
import os
import re
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from accel_detr.errors import InputError
from accel_detr.labels.builder import (
    SPLIT_NAMES,
    Collector,
    EmptySplitError,
    Layout,
    Listings,
    Part,
    files_in,
    folders_in,
    relative,
    split_lists_in,
)
from accel_detr.labels.coco_layouts import split_named
from accel_detr.labels.dataset import Box, LabelledImage, LabelledSet, OnFault, Reading
from accel_detr.labels.geometry import Move, around_turned, to_upright
from accel_detr.labels.parsing import finite, is_set
from accel_detr.labels.text_files import lines_of_list, naming, read_bytes, start_of
from accel_detr.media.finding import ANNOTATED_SUFFIX, IMAGE_EXTENSIONS
from accel_detr.media.images import read_header

_LABEL_WORD = re.compile(r"(?i)(?<![a-z])(annot[a-z]*|anns?|labels?|xmls?)(?![a-z])")
_IMAGE_FOLDERS = ("jpegimages", "images", "imgs", "img", "image", "data")
#: The XML files name their classes themselves.
_CLASS_LISTS = ("classes.txt", "label_list.txt", "labelmap.txt", "labels.txt", "predefined_classes.txt")
_LINE = "accel_detr.line"
_MOST_ELEMENTS, _DEEPEST, _LONGEST_TAG = 500_000, 100, 1000
_FILES_TRIED = 20
#: The names of a list that has all images but those for testing.
_WHOLE_LISTS = ("trainval", "default")
#: keras-yolo's lists repeat each image's boxes after its name.
_WITH_BOXES = re.compile(r"(?: [0-9]+(?:,[0-9]+){4})+$")


def recognise(root: Path, files: list[Path]) -> bool:
    documents = [file for file in files if file.suffix.lower() == ".xml"]
    spread = documents[:: len(documents) // _FILES_TRIED + 1]
    return any(re.search(r"(?i)<(\w+:|!DOCTYPE\s+)?annotation[\s>/]", start_of(file)) for file in spread)


def layout_of(root: Path, reading: Reading) -> Layout:
    files = list(files_in(root, ".xml"))
    homes = [home for home in _with_subfolders(root) if _folder(home, "imagesets")]
    if len(homes) > 1:
        raise InputError(f"{root} holds several data sets, such as {homes[0]} and {homes[1]}. Pass one as --data.")
    lists = _lists_by_split(homes[0] if homes else root, reading)
    groups = _listed(homes[0] if homes else root, lists, files)
    are_listed = any(groups.values())
    if are_listed:
        listed = {file for group in groups.values() for file in group}
        unlisted = [file for file in files if file not in listed]
    else:
        groups, lists = {}, {}
        for file in files:
            groups.setdefault(split_named(file.parent.relative_to(root)) or "", []).append(file)
        unlisted = groups.pop("", [])
        if "train" not in groups and unlisted:
            groups["train"], unlisted = unlisted, []

    parts = {}
    for split, group in groups.items():
        if not group:
            parts[split] = Part(root, partial(_refuse_empty, lists[split][0]))
            continue
        contents = f"{len(group)} XML files, such as {relative(group[0], root)}"
        if are_listed:
            contents += f", listed in {relative(lists[split][0], root)}"
        read = partial(_read, root, group, are_listed, reading)
        parts[split] = Part(root, read, contents, partial(_pictures_of, root, group))
    remarks = []
    if unlisted:
        remarks.append(
            f"{root}: {len(unlisted)} XML files, such as {unlisted[0]}, belong to no split, and are left out"
        )
    class_lists = [file for file in files_in(root, _CLASS_LISTS, depth=2) if file.name.lower() in _CLASS_LISTS]
    known = {*files, *class_lists, *(file for some in lists.values() for file in some)}
    sets = homes and _folder(homes[0], "imagesets")
    notes = [f"{relative(file, root)} is not needed" for file in class_lists[:1]]
    return Layout(parts, lambda file: file in known or bool(sets and file.is_relative_to(sets)), remarks, notes)


def _refuse_empty(file: Path, _: OnFault) -> LabelledSet:
    """Refuse an empty split, or the training images would pass for the only ones, and be scored."""
    raise EmptySplitError(file)


def _with_subfolders(root: Path) -> list[Path]:
    """Return the root and two levels of folders below it, which reaches VOCdevkit/VOC2012."""
    return [root, *(folder for child in folders_in(root) for folder in (child, *folders_in(child)))]


def _folder(parent: Path, *names: str) -> Path | None:
    return next((folder for name in names for folder in folders_in(parent) if folder.name.lower() == name), None)


def _lists_by_split(home: Path, reading: Reading) -> dict[str, list[Path]]:
    """Return the lists of ImageSets/Main, or those at the top as PaddleDetection has them."""
    sets = _folder(home, "imagesets")
    if sets is None and reading.as_released:
        return {}
    folder = home if sets is None else _folder(sets, "main") or sets
    lists = {split: [file] for split, file in split_lists_in(folder).items()}
    others = {file.stem.lower(): file for file in files_in(folder, ".txt", depth=0) if [file] not in lists.values()}
    for whole in _WHOLE_LISTS:
        if "train" not in lists and whole in others:
            lists["train"] = [others.pop(whole)]
    if sets is None:
        return lists

    # Each class may have a list of its own for each split, such as cat_val.txt.
    of_classes: dict[str, list[Path]] = {}
    for stem, file in others.items():
        ending = stem.rpartition("_")[2]
        if ending != stem and ending in (*SPLIT_NAMES, *_WHOLE_LISTS):
            of_classes.setdefault(SPLIT_NAMES.get(ending, ending), []).append(file)
        elif stem not in (*SPLIT_NAMES, "trainval"):
            lists[stem] = [file]
    for whole in _WHOLE_LISTS:
        if whole in of_classes:
            of_classes.setdefault("train", of_classes.pop(whole))
    return lists if reading.as_released else of_classes | lists


def _listed(home: Path, lists: dict[str, list[Path]], files: list[Path]) -> dict[str, list[Path]]:
    """Return each split's XML files. One that is missing stands for an image without labels."""
    labels = next((folder for folder in folders_in(home) if _holds_labels(folder)), None)
    labels = labels or _folder(home, *_IMAGE_FOLDERS) or home
    listings = Listings()
    by_stem: dict[str, list[Path]] = {}
    for file in files:
        by_stem.setdefault(file.stem, []).append(file)

    def label_file(split: str, line: str) -> Path:
        name = line.strip('"').replace("\\", "/")
        if pair := re.fullmatch(r"(?i).+?\.[a-z0-9]{3,4}[\s,;]+(.+\.xml)", name):  # an image and its XML file
            name = pair[1]
        name = _WITH_BOXES.sub("", name)
        bare = os.path.splitext(name)[0] if name.lower().endswith((*IMAGE_EXTENSIONS, ".xml")) else name
        paths = [labels / f"{stem}.xml" for stem in (name, bare, os.path.basename(bare))]
        paths.insert(2, Path(os.path.normpath(home / f"{bare}.xml")))
        found = next(filter(None, (listings.find(path.parent, [path.name]) for path in paths)), None)
        if found:
            return found
        namesakes = [file for file in by_stem.get(os.path.basename(bare), []) if file.is_relative_to(home)]
        own = [file for file in namesakes if split_named(file.parent.relative_to(home)) in (None, split)]
        return own[0] if len(own) == 1 else paths[1]

    groups: dict[str, list[Path]] = {}
    for split, some in lists.items():
        members: dict[Path, None] = {}
        for file in some:
            with naming(file):
                lines = [line for _, line in lines_of_list(file)]
            if "_" in file.stem:  # a class's list says after each name whether the image has that class
                lines = [re.sub(r"\s(-1|0|1)$", "", line).strip() for line in lines]
            members |= dict.fromkeys(label_file(split, line) for line in lines)
        groups[split] = list(members)
    if "train" in lists and lists["train"][0].stem.lower().endswith(_WHOLE_LISTS):
        held_out = set(groups.get("val", []))
        groups["train"] = [file for file in groups["train"] if file not in held_out]
    return {split: group for split, group in groups.items() if group or split == "val"}


def _holds_labels(folder: Path) -> bool:
    return bool(_LABEL_WORD.fullmatch(folder.name)) and any(files_in(folder, ".xml"))


def _pictures_of(root: Path, files: list[Path]) -> list[str]:
    listings = Listings()
    places = {folder: _image_folders(folder, root) for folder in {file.parent for file in files}}
    images = (_own_image(file, places[file.parent], listings) for file in files)
    return [str(image) for image in images if image]


def _read(root: Path, files: list[Path], are_listed: bool, reading: Reading, on_fault: OnFault) -> LabelledSet:
    collector, listings = Collector(root, on_fault, reading), Listings()
    places = {folder: _image_folders(folder, root) for folder in {file.parent for file in files}}
    owners: dict[Path, Path] = {}

    def image_for(file: Path, stated: str) -> Path:
        """Return the image that an XML file labels, trying the file's own name before the stated one.

        People rename both files, and leave `filename` as it was.
        """
        own = [*(file.stem + suffix for suffix in IMAGE_EXTENSIONS), file.stem]
        stated = stated.replace("\\", "/").rpartition("/")[2]
        if Path(stated).stem == file.stem:
            own.insert(0, stated)
        for names in (own, [stated]):
            if path := next(filter(None, (listings.find(folder, names) for folder in places[file.parent])), None):
                if owners.setdefault(path, file) != file:
                    raise InputError(f"its image {path} also belongs to {owners[path]}")
                return path
        raise InputError(f"there is no image {file.stem}.jpg or the like in {places[file.parent][0]}")

    for file in sorted(files, key=lambda file: not _own_image(file, places[file.parent], listings)):
        with collector.entry(str(file)):
            document = _parsed(file) if os.path.lexists(file) else Element("annotation")
            path = image_for(file, _text(document, "filename"))
            header = read_header(path)
            width, height = (_number(document, f"size/{side}", "0") for side in ("width", "height"))
            moved = to_upright(str(path), header, width, height, collector)
            image, objects = (
                LabelledImage(str(path), header.size),
                [*document.findall("object"), *document.findall("objects/object")],
            )
            for thing in objects:  # a `part` lies inside its object, and is none
                entry = f"{file}: line {thing.get(_LINE)}"
                with collector.entry(entry):
                    _add(collector, image, entry, thing, moved)
            collector.images.append(image)
            if not os.path.lexists(file):
                collector.remark("{} listed images, such as {}, have no XML file, and count as background", path)
    if are_listed:
        return collector.finish()
    for folder in sorted({path.parent for path in owners}):
        for path in files_in(folder, IMAGE_EXTENSIONS, depth=0):
            if path not in owners and not path.name.endswith(ANNOTATED_SUFFIX):
                collector.remark("{} images, such as {}, have no XML file in this split, and are left out", path)
    return collector.finish()


def _own_image(file: Path, folders: list[Path], listings: Listings) -> Path | None:
    found = (listings.find(folder, (file.stem + suffix for suffix in IMAGE_EXTENSIONS)) for folder in folders)
    return next(filter(None, found), None)


def _image_folders(labels: Path, root: Path) -> list[Path]:
    """Return where the images of a folder's XML files may be, the likeliest first."""
    folders = []
    for parent in (
        labels,
        *labels.parents[: len(labels.relative_to(root).parts) if labels.is_relative_to(root) else 0],
    ):
        if word := _LABEL_WORD.search(parent.name):
            beside = parent.parent if parent != root else Path(os.path.normpath(root / ".."))
            # train_annotations goes with train_images.
            names = [
                (parent.name[: word.start()] + kind + parent.name[word.end() :]).lower() for kind in _IMAGE_FOLDERS
            ]
            images = list(filter(None, (_folder(beside, name) for name in names)))
            folders += [*(folder / labels.relative_to(parent) for folder in images), *images]
            if _LABEL_WORD.fullmatch(parent.name):
                folders.append(beside)
    return list(dict.fromkeys([*folders[:1], labels, *folders, *filter(None, [_folder(labels, *_IMAGE_FOLDERS)])]))


class _Builder(TreeBuilder):
    """Builds an XML tree with lower-case tags and each element's line number, within limits of size and depth."""

    expat: Any
    _count = _depth = 0

    def start(self, tag: Any, attributes: Any) -> Element:
        self._count += 1
        self._depth += 1
        if self._count > _MOST_ELEMENTS or self._depth > _DEEPEST:
            raise InputError(f"it has more than {_MOST_ELEMENTS:,} elements, or more than {_DEEPEST} levels of them")
        if max(map(len, [tag, *attributes])) > _LONGEST_TAG:  # a namespace is repeated in each name
            raise InputError(f"it has a tag or a namespace of more than {_LONGEST_TAG:,} letters")
        return super().start(tag.rpartition("}")[2].lower(), {_LINE: str(self.expat.CurrentLineNumber)})

    def end(self, tag: Any) -> Element:
        self._depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def _refuse_declarations(name: str, system_id: Any, public_id: Any, has_internal_subset: bool) -> None:
    if has_internal_subset:
        raise InputError("it declares entities or attributes in its DOCTYPE, which are never expanded")


def _parsed(file: Path) -> Element:
    from defusedxml.ElementTree import DefusedXMLParser

    data = read_bytes(file)
    builder = _Builder()
    parser = DefusedXMLParser(target=builder)
    builder.expat = parser.parser
    parser.parser.StartDoctypeDeclHandler = _refuse_declarations
    try:
        stripped = data.removeprefix(codecs.BOM_UTF8).lstrip()  # nothing may come before the declaration
        parser.feed(stripped if stripped.startswith(b"<?xml") else data)
        document = parser.close()
    except InputError:
        raise
    except (ParseError, ValueError, LookupError) as error:
        advice = "" if data.isascii() and b"\0" not in data else "; check that it is saved as UTF-8"
        raise InputError(f"it is not valid XML ({error}){advice}") from None
    if document.tag != "annotation":
        raise InputError(f"it begins with <{document.tag[:50]}>, and Pascal VOC's files with <annotation>")
    return document


def _add(collector: Collector, image: LabelledImage, entry: str, thing: Element, moved: Move) -> None:
    name = _text(thing, "name")
    if not name:
        raise InputError("its object has no name")
    collector.add(image, entry, name, moved(_box_of(thing)), is_ignored=is_set(_text(thing, "difficult")))


def _box_of(thing: Element) -> Box:
    """Return the object's upright box, or the one that encloses its turned box."""
    if thing.find("bndbox") is None and thing.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, radians = (_number(thing, f"robndbox/{part}") for part in ("cx", "cy", "w", "h", "angle"))
        left, top, width, height = around_turned(x - width / 2, y - height / 2, width, height, math.degrees(radians))
        return left, top, left + width, top + height
    left, top, right, bottom = (_number(thing, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
    if right < left or bottom < top:
        raise InputError("its xmax or ymax is less than its xmin or ymin")
    for attribute in thing.findall("attributes/attribute"):  # CVAT's
        if _text(attribute, "name") == "rotation":
            degrees = _number(attribute, "value", "0")
            if degrees:
                left, top, width, height = around_turned(left, top, right - left, bottom - top, degrees)
                right, bottom = left + width, top + height
    return left, top, right, bottom


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: Element, path: str, default: str = "") -> float:
    text = _text(element, path) or default
    if not text:
        raise InputError(f"its object has no {path}")
    return finite(text.replace(",", "."), path)
