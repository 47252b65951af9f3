"""Saves detections as a data set, in which people correct boxes and need not draw them."""

import io
import itertools
import os
import shutil
import tempfile
import urllib.parse
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from accel_detr.data.download import is_url
from accel_detr.data.images import load_image, read_header
from accel_detr.data.labels.dataset import Annotation, LabelledImage, LabelledSet
from accel_detr.data.labels.writing import FORMATS
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.jobs.crops import safe_name
from accel_detr.jobs.files import followed, writing
from accel_detr.jobs.films import with_frames

Records = Callable[[], Iterable[dict[str, Any]]]
_SIGNATURES = {b"\xff\xd8\xff": ".jpg", b"\x89PN": ".png"}


@dataclass(frozen=True)
class DatasetWriter:
    folder: Path
    format: str = "coco"

    def check_free(self, other_outputs: Iterable[Path]) -> None:
        """Nothing lifts this: the folder may hold days of corrections."""
        for path in other_outputs:
            if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.folder)):
                raise InputError(f"{self.folder} is for the data set alone. Put {path} somewhere else.")
        with writing(self.folder):
            if os.path.lexists(self.folder) and (not self.folder.is_dir() or os.listdir(self.folder)):
                raise InputError(f"{self.folder} is not empty. Choose a new folder for --save-dataset.")

    def write(self, records: Records, urls: dict[str, str]) -> None:
        found = {(one["label_id"], one["label"]) for record in records() for one in record.get("detections", ())}
        if not (classes := list(dict.fromkeys(name for _, name in sorted(found)))):
            raise InputError(f"Nothing was found, so {self.folder} was not written. Lower --threshold.")
        layout, target, images, taken = FORMATS[self.format], followed(self.folder).absolute(), [], set[str]()
        with writing(self.folder):
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{target.name[:50]}.", dir=target.parent) as scratch:
                root = Path(scratch, "set")
                (root / layout.images).mkdir(parents=True)
                for result in _results(records, urls):
                    try:
                        path = _copy(result, root / layout.images / _free_stem(result, taken))
                    except InputError as error:
                        warnings.warn(f"{error} It is left out of {self.folder}.", stacklevel=1)
                        continue
                    notes = [
                        Annotation("", classes.index(label), tuple(box), (box[2] - box[0]) * (box[3] - box[1]), False)  # type: ignore[arg-type]
                        for label, _, _, box in result
                        if box[2] > box[0] and box[3] > box[1]
                    ]
                    images.append(LabelledImage(str(path), (result.width, result.height), notes))
                layout.write(LabelledSet(classes, images, []), root)
                root.rename(target)


def _results(records: Records, urls: dict[str, str]) -> Iterator[Detections]:
    for (name, is_filmed), group in itertools.groupby(records(), lambda record: (record["image"], "frame" in record)):
        name = urls.get(name, name)
        read = partial(with_frames, name) if is_filmed else partial(map, Detections.from_dict)
        yield from (result for result in read(record | {"image": name} for record in group) if not result.error)


def _free_stem(result: Detections, taken: set[str]) -> str:
    """Label files go by the stem, and some file systems ignore case."""
    name = result.image or ""
    stem = safe_name(PurePath(urllib.parse.urlsplit(name).path if is_url(name) else name).stem).replace(".", "_")
    stem += "" if result.frame is None else f"_{result.frame:06}"
    stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    stem = next(free for free in stems if free.casefold() not in taken and free.casefold() != "classes")
    taken.add(stem.casefold())
    return stem


def _copy(result: Detections, stem: Path) -> Path:
    """Tools disagree about EXIF rotation and rarer formats, so such pictures are saved as they were seen."""
    source = result.source
    assert source is not None
    if isinstance(source, str) and not is_url(source) and read_header(source) == ((result.width, result.height), 1):
        with open(source, "rb") as file:
            suffix = _SIGNATURES.get(file.read(3))
        if suffix:
            return Path(shutil.copyfile(source, stem.with_suffix(suffix)))
    picture = load_image(source)
    if picture.size != (result.width, result.height):
        raise InputError(f"{result.image} has changed since its boxes were found.")
    picture.info.clear()
    kind = "JPEG" if max(picture.size) <= 65500 else "PNG"
    picture.save(encoded := io.BytesIO(), kind, quality=95)
    (path := stem.with_suffix(".jpg" if kind == "JPEG" else ".png")).write_bytes(encoded.getbuffer())
    return path
