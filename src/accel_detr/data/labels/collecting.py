"""What the readers of YOLO, Pascal VOC and Hugging Face data sets share."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from accel_detr.common.text import one_plain_line
from accel_detr.data.labels.dataset import Annotation, Box, LabelledImage, LabelledSet, OnFault, check_on_picture
from accel_detr.errors import InputError


class Part(NamedTuple):
    """One split of a data set."""

    #: How messages name it.
    annotations: Path
    read: Callable[[OnFault], LabelledSet]


class Collector:
    def __init__(self, source: Path, on_fault: OnFault, class_ids: dict[str, str] | None = None) -> None:
        self._source, self._on_fault, self._class_ids = source, on_fault, class_ids or {}
        self._classes = {name: index for index, name in enumerate(dict.fromkeys(self._class_ids.values()))}
        self._examples: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self.images: list[LabelledImage] = []
        self.adjustments: list[str] = []
        self.remarks: list[str] = []

    @contextmanager
    def entry(self, name: str) -> Iterator[None]:
        """A fault inside leaves this entry out, or stops the reading."""
        try:
            yield
        except _Stopped:
            raise
        except InputError as fault:
            try:
                self._on_fault(one_plain_line(f"{name}: {str(fault).rstrip('.')}"))
            except InputError as refusal:
                raise _Stopped(str(refusal)) from None

    def add(
        self, image: LabelledImage, entry: str, name: str, box: Box, is_crowd: bool = False, is_ignored: bool = False
    ) -> None:
        width, height = box[2] - box[0], box[3] - box[1]
        if min(width, height) < 0:
            raise InputError("its box has a negative width or height")
        check_on_picture(box, image.size)
        category = self._classes.setdefault(name, len(self._classes))
        image.annotations.append(Annotation(entry, category, box, width * height, is_crowd, is_ignored))

    def remark(self, template: str, example: object) -> None:
        """Each template is said once, with how often it applied and the first example."""
        self._counts[template] += 1
        self._examples.setdefault(template, str(example))

    def finish(self) -> LabelledSet:
        counted = [template.format(count, self._examples[template]) for template, count in self._counts.items()]
        remarks = [*dict.fromkeys(self.remarks), *(one_plain_line(f"{self._source}: {line}") for line in counted)]
        return LabelledSet(list(self._classes), self.images, self.adjustments, remarks, self._class_ids)


class _Stopped(InputError):
    """A refusal on its way through the entries around its own."""


class Listings:
    """Finds files whatever the case of their names, as the system that they were labelled on did."""

    def __init__(self) -> None:
        self._folders: dict[Path, tuple[set[str], dict[str, str]]] = {}

    def find(self, folder: Path, names: Iterable[str]) -> Path | None:
        if folder not in self._folders:
            listed = [path.name for path in files_in(folder, "", depth=0)]
            self._folders[folder] = set(listed), {_folded(name): name for name in listed}
        exact, folded = self._folders[folder]
        found = (name if name in exact else folded.get(_folded(name)) for name in names)
        return next((folder / name for name in found if name), None)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return sorted((e for e in listing if not e.name.startswith((".", "__MACOSX"))), key=lambda e: e.name)
    except (OSError, ValueError):
        return []


def folders_in(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def files_in(folder: Path, suffixes: str | tuple[str, ...], depth: int = 8) -> Iterator[Path]:
    """Sorted, without hidden ones, down to `depth` levels of folders."""
    for entry in _entries(folder):
        if entry.is_dir():
            is_loop = entry.is_symlink() and Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(entry))
            yield from files_in(Path(entry.path), suffixes, depth - 1) if depth and not is_loop else ()
        elif entry.name.lower().endswith(suffixes):
            yield Path(entry.path)
