"""Reads Pascal VOC labels, also as LabelImg, CVAT and Roboflow write them."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from accel_detr.data.finding import ANNOTATED_SUFFIX, IMAGE_EXTENSIONS
from accel_detr.data.images import read_header
from accel_detr.data.labels.collecting import Collector, Listings, Part, files_in, folders_in
from accel_detr.data.labels.dataset import Box, LabelledImage, LabelledSet, OnFault
from accel_detr.data.labels.documents import check_names, lines_of_list, naming, read_text
from accel_detr.data.labels.geometry import around_turned, to_upright
from accel_detr.data.labels.layouts import split_named
from accel_detr.data.labels.values import finite, is_set
from accel_detr.errors import InputError

_LABEL_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls")
_IMAGE_FOLDERS = ("jpegimages", "images", "imgs", "img")
_LINE = "accel_detr.line"
_MOST_ELEMENTS, _DEEPEST, _LONGEST_TAG = 500_000, 100, 1000


def parts_of(root: Path) -> dict[str, Part] | None:
    files = list(files_in(root, ".xml"))
    if not files:
        return None
    homes = [home for home in _with_subfolders(root) if _folder(home, "imagesets")]
    if len(homes) > 1:
        raise InputError(f"{root} holds several data sets, such as {homes[0]} and {homes[1]}. Pass one as --data.")
    groups = _listed(homes[0]) if homes else {}
    if are_listed := bool(groups):
        listed = {file for group in groups.values() for file in group}
        unlisted = [file for file in files if file not in listed]
    else:
        for file in files:
            groups.setdefault(split_named(file.parent.relative_to(root)) or "", []).append(file)
        unlisted = groups.pop("", [])
        if "train" not in groups and unlisted:
            groups["train"], unlisted = unlisted, []
    return {split: Part(root, partial(_read, root, group, are_listed, unlisted)) for split, group in groups.items()}


def _with_subfolders(root: Path) -> list[Path]:
    """As far down as VOCdevkit/VOC2012."""
    return [root, *(folder for child in folders_in(root) for folder in (child, *folders_in(child)))]


def _folder(parent: Path, *names: str) -> Path | None:
    return next((folder for name in names for folder in folders_in(parent) if folder.name.lower() == name), None)


def _listed(home: Path) -> dict[str, list[Path]]:
    sets = _folder(home, "imagesets") or home
    labels = _folder(home, *_LABEL_FOLDERS) or _folder(home, *_IMAGE_FOLDERS) or home
    lists = {file.stem.lower(): file for file in files_in(_folder(sets, "main") or sets, ".txt", depth=0)}
    listings = Listings()

    def label_file(line: str) -> Path:
        name = line.strip('"').replace("\\", "/")
        bare = os.path.splitext(name)[0] if name.lower().endswith((*IMAGE_EXTENSIONS, ".xml")) else name
        paths = [labels / f"{stem}.xml" for stem in (name, bare, os.path.basename(bare))]
        return next(filter(None, (listings.find(path.parent, [path.name]) for path in paths)), paths[1])

    def members(*names: str) -> list[Path]:
        if (file := next((lists[name] for name in names if name in lists), None)) is None:
            return []
        with naming(file):
            return list(dict.fromkeys(label_file(line) for _, line in lines_of_list(file)))

    groups = {"val": members("val", "valid", "validation"), "test": members("test")}
    held_out = set(groups["val"])
    groups["train"] = members("train", "training") or [f for f in members("trainval", "default") if f not in held_out]
    return {split: files for split, files in groups.items() if files}


def _read(root: Path, files: list[Path], are_listed: bool, unlisted: list[Path], on_fault: OnFault) -> LabelledSet:
    collector, listings = Collector(root, on_fault), Listings()
    places = {folder: _image_folders(folder, root) for folder in {file.parent for file in files}}
    owners: dict[Path, Path] = {}

    def image_for(file: Path, stated: str) -> Path:
        """The file's own name comes first. People rename both files, and leave `filename` as it was."""
        own = [*(file.stem + suffix for suffix in IMAGE_EXTENSIONS), file.stem]
        stated = stated.replace("\\", "/").rpartition("/")[2]
        for names in ([stated] * (Path(stated).stem == file.stem) + own, [stated]):
            if path := next(filter(None, (listings.find(folder, names) for folder in places[file.parent])), None):
                if owners.setdefault(path, file) != file:
                    raise InputError(f"its image {path} also belongs to {owners[path]}")
                return path
        raise InputError(f"there is no image {file.stem}.jpg or the like in {places[file.parent][0]}")

    for file in sorted(files, key=lambda file: not _has_own_image(file, places[file.parent], listings)):
        with collector.entry(str(file)):
            document, encoding = _parsed(file) if os.path.lexists(file) else (Element("annotation"), "utf-8")
            path = image_for(file, _text(document, "filename"))
            header = read_header(path)
            width, height = (_number(document, f"size/{side}", "0") for side in ("width", "height"))
            moved = to_upright(str(path), header, width, height, collector.adjustments)
            image, objects = LabelledImage(str(path), header.size), document.findall("object")
            collector.remarks += check_names(file, encoding, (_text(thing, "name") for thing in objects))[:1]
            for thing in objects:  # a `part` lies inside its object, and is none
                with collector.entry(entry := f"{file}: line {thing.get(_LINE)}"):
                    _add(collector, image, entry, thing, moved)
            collector.images.append(image)
            if not os.path.lexists(file):
                collector.remark("{} listed images, such as {}, have no XML file, and count as background", path)
    for file in unlisted:
        collector.remark("{} XML files, such as {}, belong to no split, and are left out", file)
    for folder in [] if are_listed else sorted({path.parent for path in owners}):
        for path in files_in(folder, IMAGE_EXTENSIONS, depth=0):
            if path not in owners and not path.name.endswith(ANNOTATED_SUFFIX):
                collector.remark("{} images, such as {}, have no XML file in this split, and are left out", path)
    return collector.finish()


def _has_own_image(file: Path, folders: list[Path], listings: Listings) -> bool:
    return any(listings.find(folder, (file.stem + suffix for suffix in IMAGE_EXTENSIONS)) for folder in folders)


def _image_folders(labels: Path, root: Path) -> list[Path]:
    folders = []
    for parent in (labels, *labels.parents[: len(labels.relative_to(root).parts)]):
        if parent.name.lower() in _LABEL_FOLDERS:
            beside = parent.parent if parent != root else Path(os.path.normpath(root / ".."))
            images = [folder for name in _IMAGE_FOLDERS if (folder := _folder(beside, name))]
            folders += [*(folder / labels.relative_to(parent) for folder in images), *images, beside]
    return list(dict.fromkeys([*folders[:1], labels, *folders, *filter(None, [_folder(labels, *_IMAGE_FOLDERS)])]))


class _Builder(TreeBuilder):
    """Lowers the tags, and notes each element's line."""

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


def _parsed(file: Path) -> tuple[Element, str]:
    from defusedxml.ElementTree import DefusedXMLParser

    text, encoding = read_text(file)
    parser = DefusedXMLParser(target=(builder := _Builder()))
    builder.expat = parser.parser
    parser.parser.StartDoctypeDeclHandler = _refuse_declarations
    try:
        parser.feed(text.lstrip() if text.lstrip().startswith("<?xml") else text)
        document = parser.close()
    except InputError:
        raise
    except (ParseError, ValueError) as error:
        raise InputError(f"it is not valid XML ({error})") from None
    if document.tag != "annotation":
        raise InputError(f"it begins with <{document.tag[:50]}>, and Pascal VOC's files with <annotation>")
    return document, encoding


def _add(collector: Collector, image: LabelledImage, entry: str, thing: Element, moved: Callable[[Box], Box]) -> None:
    if not (name := _text(thing, "name")):
        raise InputError("its object has no name")
    left, top, right, bottom = (_number(thing, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
    if right < left or bottom < top:
        raise InputError("its xmax or ymax is less than its xmin or ymin")
    for attribute in thing.findall("attributes/attribute"):  # CVAT's
        if _text(attribute, "name") == "rotation" and (degrees := _number(attribute, "value", "0")):
            left, top, width, height = around_turned(left, top, right - left, bottom - top, degrees)
            right, bottom = left + width, top + height
    collector.add(image, entry, name, moved((left, top, right, bottom)), is_ignored=is_set(_text(thing, "difficult")))


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: Element, path: str, default: str = "") -> float:
    if not (text := _text(element, path) or default):
        raise InputError(f"its object has no {path}")
    return finite(text.replace(",", "."), path)
