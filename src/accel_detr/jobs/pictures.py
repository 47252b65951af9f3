"""Where annotated pictures go."""

import hashlib
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from accel_detr.data.download import is_url
from accel_detr.data.sources import ANNOTATED_SUFFIX
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.jobs.files import replacing

_LONGEST_NAME = 255 - len(ANNOTATED_SUFFIX)
_JPEG_SIDE = 65500


class PictureFolder:
    """Mirrors the inputs' folders. Each picture has its input's whole name and a suffix, so no two collide."""

    def __init__(self, folder: Path, images: Sequence[str]) -> None:
        self.folder = folder
        parents = {os.path.dirname(os.path.abspath(name)) for name in images if not is_url(name)}
        self._root = os.path.commonpath(list(parents)) if parents else ""

    def path_for(self, image: str) -> Path:
        mark = hashlib.sha256(os.fsencode(image)).hexdigest()[:12]
        if is_url(image):
            last_part = urllib.parse.quote(image.partition("?")[0].rpartition("/")[2], safe="")
            return self.folder / f"{mark}-{last_part[:80]}{ANNOTATED_SUFFIX}"
        path = self.folder / os.path.relpath(image, self._root)
        name = path.name if len(os.fsencode(path.name)) <= _LONGEST_NAME else f"{path.name[:50]}-{mark}"
        return path.with_name(name + ANNOTATED_SUFFIX)

    def save(self, result: Detections) -> Detections:
        if result.image and not result.error:
            try:
                picture = result.draw()
            except InputError as error:  # it has gone since it was first read
                return Detections(result.image, error=str(error))
            picture.thumbnail((_JPEG_SIDE, _JPEG_SIDE))
            with replacing(self.path_for(result.image)) as scratch:
                picture.save(scratch, "JPEG", quality=90)
        return result
