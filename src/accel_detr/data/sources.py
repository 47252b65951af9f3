"""Expands files, folders, globs, URLs and list files into the names of images and videos."""

import glob
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from accel_detr.common.text import encoding_of
from accel_detr.data.addresses import has_scheme
from accel_detr.data.video.names import ANNOTATED_VIDEO_SUFFIX, VIDEO_EXTENSIONS, addressed, has_video_name, is_camera
from accel_detr.errors import InputError, one_line

#: What annotated pictures end in. Folders and globs pass them over.
ANNOTATED_SUFFIX = ".boxes.jpg"
IMAGE_EXTENSIONS = tuple(
    f".{kind}"
    for kind in "jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif jp2 ppm pgm mpo".split()  # noqa: SIM905
)
_LISTS = (".txt", ".lst", ".list")


def identity(name: str) -> str:
    return name if has_scheme(name) or is_camera(name) else os.path.abspath(name)


def is_video(source: Any) -> bool:
    """A picture with a video's name is a picture."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    return isinstance(name, str) and has_video_name(name) and not _has_image_header(os.path.expanduser(name))


def names_several(source: Any) -> bool:
    """Whether it is a folder, a list or a glob with matches."""
    if not isinstance(source, str | os.PathLike) or has_scheme(path := os.path.expanduser(source)):
        return False
    is_list = path.lower().endswith(_LISTS) and os.path.isfile(path) and not _has_image_header(path)
    return is_list or os.path.isdir(path) or (_is_glob(path) and any(_glob(path)))


def find_images(sources: Iterable[str], videos: bool = False, live: bool = False) -> list[str]:
    """In the order given, each folder sorted, and each once.

    A video that is named is always taken, and those in folders with `videos`. With `live`, URLs are streams.
    """
    found: dict[str, str] = {}
    for source in sources:
        names = [addressed(name, live) for name in _expand(source, videos)]
        if not names:
            has_videos = source != "-" and any(_expand(source, True))
            fix = "For its videos, pass --videos (videos=True)" if has_videos else "Check the path"
            raise InputError(f"There are no images in {source}. {fix}.")
        for name in names:
            if getattr(found.setdefault(identity(name), name), "whole", None) != getattr(name, "whole", None):
                raise InputError(
                    f"Two sources differ only in what is kept secret of {name}. Give each a run of its own."
                )
    return list(found.values())


def _expand(source: str, videos: bool, in_list: bool = False) -> Iterator[str]:
    path = os.path.expanduser(source)
    is_wanted = _is_image_or_video if videos or path.lower().endswith(VIDEO_EXTENSIONS) else _is_image
    if has_scheme(source):
        yield source
    elif os.path.isdir(path):
        yield from _files_in(path, is_wanted)
    elif not in_list and (source == "-" or (path.lower().endswith(_LISTS) and not _has_image_header(path))):
        for entry in _read_list(path):
            yield from _expand(entry, videos, in_list=True)
    elif not in_list and _is_glob(path):
        for match in sorted(_glob(path)):
            yield from _files_in(match, is_wanted) if os.path.isdir(match) else filter(is_wanted, [match])
    else:
        yield path  # if it is missing, it gets an error of its own and the rest go on


def _is_glob(path: str) -> bool:
    return not os.path.exists(path) and any(mark in path for mark in "*?[")


def _files_in(folder: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    return (path for path in _walk(folder, frozenset(), set(), is_wanted) if not path.endswith(os.sep))


def _is_image_or_video(path: str) -> bool:
    return _is_image(path) or (path.lower().endswith(VIDEO_EXTENSIONS) and not path.endswith(ANNOTATED_VIDEO_SUFFIX))


def _walk(
    folder: str, ancestors: frozenset[str], followed: set[str], is_wanted: Callable[[str], bool]
) -> Iterator[str]:
    """The wanted files below a folder, and the folders, each with a separator at its end.

    No link is followed twice, or back up. A folder that cannot be listed counts as a file, and so gets an error.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder.rstrip(os.sep)
        return
    yield os.path.join(folder, "")
    for entry in entries:
        path, place = entry.name if folder == "." else entry.path, os.path.join(real, entry.name)
        if entry.name.startswith(".") or entry.name == "__MACOSX" or place in followed:
            continue
        if os.path.isdir(path):
            followed.update([place] * entry.is_symlink())
            yield from _walk(path, ancestors | {real}, followed, is_wanted)
        elif is_wanted(path):
            yield path


def _glob(pattern: str) -> Iterator[str]:
    """Python's own `**` follows a loop of links until the system stops it."""
    parts = pattern.replace(os.sep, "/").split("/")
    if "**" not in parts:
        yield from glob.iglob(pattern)
        return
    head, tail = "".join(f"{part}/" for part in parts[: parts.index("**")]), "/".join(parts[parts.index("**") + 1 :])
    for base in glob.glob(head) if head else ["."]:
        if not tail:
            yield base
            continue
        for folder in _walk(base, frozenset(), set(), lambda _: False):
            start = folder if head else folder.removeprefix(f".{os.sep}")
            yield from _glob(glob.escape(start) + tail) if folder.endswith(os.sep) else [folder]


def _is_image(path: str) -> bool:
    """A broken link counts, so that it is reported. A pipe or a device does not."""
    if path.endswith(ANNOTATED_SUFFIX) or (os.path.exists(path) and not os.path.isfile(path)):
        return False
    return path.lower().endswith(IMAGE_EXTENSIONS) or _has_image_header(path)


def _has_image_header(path: str) -> bool:
    """Not TIFF's, which cameras' raw files share. Motion JPEG begins as a photo does."""
    if not os.path.isfile(path) or path.lower().endswith((".mjpg", ".mjpeg")):
        return False
    try:
        with open(path, "rb") as file:
            header = file.read(12)
    except OSError:
        return False
    return header.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a")) or header[8:] == b"WEBP"


def decode_text(data: bytes) -> str:
    return data.decode(encoding_of(data), errors="replace")


def _read_list(path: str) -> Iterator[str]:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the list {path} ({one_line(error)}). Check the path.") from None
    lines = re.split("[\r\n]", decode_text(data))
    # `find` writes each name's bytes as they are on the disk, where they need not share an encoding.
    verbatim = lines if b"\0" in data else map(os.fsdecode, re.split(b"[\r\n]", data))
    for readings in zip(lines, verbatim, strict=False):
        entries = [line.strip().strip('"') for line in dict.fromkeys(readings)]  # Windows quotes the paths it copies
        spellings = [spelling for entry in entries for spelling in (entry, entry.replace("\\", "/"))]
        beside = [os.path.join(os.path.dirname(path), spelling) for spelling in spellings]
        existing = next(filter(os.path.exists, [*beside, *spellings]), None)
        if entries[0] and (existing or not entries[0].startswith("#")):
            yield existing or entries[0]
