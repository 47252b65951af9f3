"""Where annotated pictures go."""

import contextlib
import glob
import hashlib
import io
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from PIL.JpegImagePlugin import JpegImageFile

from accel_detr.data.addresses import has_scheme
from accel_detr.data.sources import ANNOTATED_SUFFIX, identity
from accel_detr.data.video.names import is_camera
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.jobs.files import replacing

_LONGEST_NAME = 255 - len(ANNOTATED_SUFFIX)
_JPEG_SIDE = 65500
_JPEG_END = b"\xff\xd9"


class PictureFolder:
    """Mirrors the inputs' folders. Each picture has its input's whole name and a suffix, so no two collide.

    A picture's comment tells which image and which `run` it comes from.
    """

    def __init__(self, folder: Path, images: Sequence[str], root: str | None = None, run: str = "") -> None:
        self.folder, self._run = folder, run
        parents = {os.path.dirname(os.path.abspath(name)) for name in images if not _is_remote(name)}
        #: The inputs' folder that `folder` stands for.
        self.root = root or (os.path.commonpath(list(parents)) if parents else "")

    def path_for(self, image: str) -> Path:
        mark = _digest(image)
        if _is_remote(image):
            last_part = urllib.parse.quote(image.partition("?")[0].rpartition("/")[2], safe="")
            return self.folder / f"{mark}-{last_part[:80]}{ANNOTATED_SUFFIX}"
        inside = Path(os.path.relpath(image, self.root))
        if inside.parts[:1] == ("..",):  # a source that a resumed run has added
            parent = Path(identity(image)).parent
            inside = Path(f"{parent.name[:50]}-{_digest(str(parent))}", inside.name)
        path = self.folder / inside
        name = path.name if len(os.fsencode(path.name)) <= _LONGEST_NAME else f"{path.name[:50]}-{mark}"
        return path.with_name(name + ANNOTATED_SUFFIX)

    def stem_for(self, image: str) -> Path:
        """The same without its suffix, for other files that are made from the image."""
        return Path(str(self.path_for(image)).removesuffix(ANNOTATED_SUFFIX))

    def frames_of(self, video: str) -> list[str]:
        """The names of its first frame, and of those whose picture's place is taken."""
        first = self.path_for(frame_name(video, 0))
        others = first.parent.glob(f"{glob.escape(os.path.basename(video))}.*{ANNOTATED_SUFFIX}")
        numbers = (path.name.removesuffix(ANNOTATED_SUFFIX).rpartition(".")[2] for path in others)
        return [frame_name(video, frame) for frame in sorted({0, *map(int, filter(str.isdecimal, numbers))})]

    def is_own(self, image: str) -> bool:
        """Whether the picture that stands in its place is this run's, of this image."""
        return self._comment_in(self.path_for(image)) == self._comment_for(image)

    def is_unsigned(self, image: str) -> bool:
        return self._comment_in(self.path_for(image)) is None

    def is_cut_off(self, image: str) -> bool:
        """One that is missing is not: the user may have deleted it, or another machine may have it."""
        if not os.path.isfile(path := self.path_for(image)):
            return False
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - len(_JPEG_END)))
            return file.read() != _JPEG_END

    def _comment_for(self, image: str) -> bytes:
        return f"accel-detr {_digest(self._run + identity(image))}".encode()

    def _comment_in(self, path: Path) -> bytes | None:
        with contextlib.suppress(Exception), path.open("rb") as file:
            return JpegImageFile(file).info.get("comment")
        return None

    def save(self, result: Detections) -> Detections:
        if result.image and not result.error:
            try:
                picture = result.draw()
            except InputError as error:  # it has gone since it was first read
                return Detections(result.image, error=str(error))
            name = frame_name(result.image, result.frame)
            picture.thumbnail((_JPEG_SIDE, _JPEG_SIDE))
            encoded = io.BytesIO()  # writing a file itself, Pillow does not notice that the disk took only a part
            picture.save(encoded, "JPEG", quality=90, comment=self._comment_for(name))
            with replacing(self.path_for(name)) as scratch:
                scratch.write_bytes(encoded.getbuffer())
        return result


def frame_name(image: str, frame: int | None) -> str:
    path, mark, query = image.partition("?") if has_scheme(image) else (image, "", "")
    return image if frame is None else f"{path}.{frame:06}{mark}{query}"


def _is_remote(name: str) -> bool:
    return has_scheme(name) or is_camera(name)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
