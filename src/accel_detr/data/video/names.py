"""Tells videos from pictures, and live sources from files, by their names."""

import os
import re
from typing import Any

from accel_detr.data.addresses import Address, has_scheme

#: What annotated videos end in. Folders and globs pass them over.
ANNOTATED_VIDEO_SUFFIX = ".boxes.mp4"
VIDEO_EXTENSIONS = tuple(
    f".{kind}"
    for kind in "mp4 m4v mov mkv webm avi mpg mpeg ts mts m2ts wmv flv 3gp ogv mxf mjpg mjpeg".split()  # noqa: SIM905
)
_STREAMED = (".mjpg", ".mjpeg", ".m3u8", ".flv")
_CAMERA = re.compile(r"camera:.+|/dev/video\d+")


class LiveAddress(Address):
    """One that the user has said is a stream."""


def is_camera(name: str) -> bool:
    return bool(_CAMERA.fullmatch(name)) and not os.path.isfile(name)


def is_live(name: str) -> bool:
    if not has_scheme(name):
        return is_camera(name)
    return isinstance(name, LiveAddress) or not name.lower().startswith("http") or _path_of(name).endswith(_STREAMED)


def has_video_name(name: str) -> bool:
    return is_live(name) or (_path_of(name) if has_scheme(name) else name.lower()).endswith(VIDEO_EXTENSIONS)


def addressed(source: Any, live: bool = False) -> Any:
    """A URL as an `Address`. With `live`, it is a stream. Anything else stays as it is."""
    if not (isinstance(source, str) and has_scheme(source)) or isinstance(source, Address):
        return source
    return LiveAddress.of(source, True) if live else Address.of(source, has_video_name(Address.of(source)))


def _path_of(url: str) -> str:
    return re.split("[?#]", url.lower())[0]
