"""Expands files, folders, globs, URLs and list files into the names of images."""

import glob
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from accel_detr.common.text import encoding_of
from accel_detr.data.download import is_url
from accel_detr.errors import InputError, one_line

#: What annotated pictures end in. Folders and globs pass them over.
ANNOTATED_SUFFIX = ".boxes.jpg"
IMAGE_EXTENSIONS = tuple(
    f".{kind}"
    for kind in "jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif jp2 ppm pgm mpo".split()  # noqa: SIM905
)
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
        yield from _images_in(path)
    elif not in_list and (source == "-" or (path.lower().endswith(_LISTS) and not _has_image_header(path))):
        for entry in _read_list(path):
            yield from _expand(entry, in_list=True)
    elif not in_list and not os.path.exists(path) and any(mark in path for mark in "*?["):
        for match in sorted(_glob(path)):
            yield from _images_in(match) if os.path.isdir(match) else filter(_is_image, [match])
    else:
        yield path  # if it is missing, it gets an error of its own and the rest go on


def _images_in(folder: str) -> Iterator[str]:
    return (path for path in _walk(folder, frozenset(), set(), _is_image) if not path.endswith(os.sep))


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
    """Not TIFF's, which cameras' raw files share."""
    if not os.path.isfile(path):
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
