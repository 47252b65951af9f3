"""Expands files, folders, globs, URLs and list files into the names of images."""

import codecs
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from accel_detr.data.download import is_url
from accel_detr.errors import InputError, one_line

#: What annotated pictures end in. Folders and globs pass them over.
ANNOTATED_SUFFIX = ".boxes.jpg"
_EXTENSIONS: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".avif",
    ".heic",
)
_EXTENSIONS += (".heif", ".jp2", ".ppm", ".pgm", ".mpo")
_LISTS = (".txt", ".lst", ".list")


def identity(name: str) -> str:
    return name if is_url(name) else os.path.abspath(name)


def find_images(sources: Iterable[str]) -> list[str]:
    """In the order given, each folder sorted, and each image once."""
    found: dict[str, str] = {}
    for source in sources:
        names = list(_expand(source))
        if not names:
            raise InputError(f"There are no images in {source}. Check the path.")
        for name in names:
            found.setdefault(identity(name), name)
    return list(found.values())


def _expand(source: str, in_list: bool = False) -> Iterator[str]:
    path = os.path.expanduser(source)
    if is_url(source):
        yield source
    elif os.path.isdir(path):
        yield from _walk(path, set())
    elif not in_list and (source == "-" or (path.lower().endswith(_LISTS) and not _has_image_header(path))):
        for entry in _read_list(path):
            yield from _expand(entry, in_list=True)
    elif not in_list and not os.path.exists(path) and any(mark in path for mark in "*?["):
        for match in sorted(glob.glob(path, recursive=True)):
            yield from _walk(match, set()) if os.path.isdir(match) else filter(_is_image, [match])
    else:
        yield path  # if it is missing, it gets an error of its own and the rest go on


def _walk(folder: str, ancestors: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link back up
        return
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith(".") and name != "__MACOSX")
    except OSError as error:
        raise InputError(f"Cannot list {folder} ({one_line(error)}). Check its permissions.") from None
    for name in names:
        path = name if folder == "." else os.path.join(folder, name)
        yield from _walk(path, ancestors | {real}) if os.path.isdir(path) else filter(_is_image, [path])


def _is_image(path: str) -> bool:
    return not path.endswith(ANNOTATED_SUFFIX) and (path.lower().endswith(_EXTENSIONS) or _has_image_header(path))


def _has_image_header(path: str) -> bool:
    """Not TIFF's, which cameras' raw files share."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        header = file.read(12)
    return header.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a")) or header[8:] == b"WEBP"


def decode_text(data: bytes) -> str:
    """As editors and shells save it: UTF-8, UTF-16 or Windows' Western encoding."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _read_list(path: str) -> Iterator[str]:
    try:
        text = decode_text(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the list {path} ({one_line(error)}). Check the path.") from None
    for line in text.replace("\r", "\n").split("\n"):
        entry = line.strip().strip('"')  # Windows quotes the paths that it copies
        spellings = (entry, entry.replace("\\", "/"))
        beside = [os.path.join(os.path.dirname(path), spelling) for spelling in spellings]
        existing = next(filter(os.path.exists, [*beside, *spellings]), None)
        if entry and (existing or not entry.startswith("#")):
            yield existing or entry
