"""Reads a file, URL or image in memory as the upright RGB picture that a viewer would show."""

import contextlib
import io
import os
import stat
import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from accel_detr.data.download import Fetched, download, is_url
from accel_detr.data.pixels import is_deep_colour, to_rgb, with_low_bytes
from accel_detr.errors import InputError, one_line

Source = str | os.PathLike[str] | bytes | Image.Image
Size = tuple[int, int]  # width, height

MAX_PIXELS = 300_000_000
MAX_SIDE = 1_000_000
_ORIENTATION = 0x0112
_TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF orientation
_RUN_PROGRAMS = ("EPS", "WMF")


class Picture(NamedTuple):
    #: Upright and RGB. A large JPEG may have been decoded at a reduced size.
    image: Image.Image
    #: Of the upright original.
    size: Size


class Header(NamedTuple):
    size: Size  # upright
    orientation: int  # EXIF's, from 1 to 8


def load_image(source: Source) -> Image.Image:
    return read_picture(source).image


def read_picture(source: Source, needed: Callable[[Size], Size] | None = None) -> Picture:
    """`needed` gives the size that the caller will resize to, from the upright size."""
    source = file_behind(source) or source
    with _opened(source) as image:
        if image is not source and is_deep_colour(image):
            image = with_low_bytes(image, _identify(io.BytesIO(_contents(image.fp))))
        if not isinstance(image, JpegImageFile):
            image.load()
        size, orientation = _header(image)
        if needed and image is not source:
            wanted = _turned(needed(size), orientation)
            reduced = image.draft(None, wanted)
            if reduced and reduced[1][2:] != image.size:  # the last pixels are only partly in the picture
                image = to_rgb(image).resize(wanted, Image.Resampling.BILINEAR, reduced[1])
        image.load()
        image = to_rgb(image)
        if orientation in _TURNS:
            image = image.transpose(_TURNS[orientation])
        return Picture(image, size)


def file_behind(source: Any) -> bytes | None:
    """The contents of a file with deep colours that the caller has opened, and Pillow would cut to 8 bits."""
    is_unread = isinstance(source, Image.Image) and getattr(source, "fp", None) and getattr(source, "tile", None)
    return _contents(source.fp) if is_unread and not source.tell() and is_deep_colour(source) else None


def read_header(source: Source) -> Header:
    with _opened(source) as image:
        return _header(image)


def _header(image: Image.Image) -> Header:
    if image.format in ("TIFF", "PNG"):
        image.load()  # which turns a TIFF upright. `getexif` would load a PNG, and its failure must not be suppressed
    orientation = 1
    with contextlib.suppress(Exception):  # damaged metadata is no reason to refuse the pixels
        orientation = int(image.getexif().get(_ORIENTATION, 1))
    orientation = orientation if orientation in _TURNS else 1
    return Header(_turned(image.size, orientation), orientation)


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation > 4 else size


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Any]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "given in memory"
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Image.Image):
                image = source
            elif isinstance(source, bytes):
                image = _identify(io.BytesIO(source))
            else:
                image = _identify(stack.enter_context(_open(name)))
            if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise InputError(
                    f"Image {name} is {image.width}x{image.height}, and must have 1 to {MAX_PIXELS:,} pixels, "
                    f"and at most {MAX_SIDE:,} on a side. Scale it."
                )
            yield image
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"Image {name} does not exist. Check the path.") from None
    except PermissionError:
        kind = "Folder" if os.path.isdir(name) else "Image"
        raise InputError(f"{kind} {name} may not be read. Check its permissions.") from None
    except UnidentifiedImageError:
        fix = "pip install pillow-heif" if Path(name).suffix.lower() in (".heic", ".heif") else "Save it as JPEG or PNG"
        raise InputError(f"{name} is not an image that Pillow can read. {fix}.") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"Image {name} is too large ({one_line(error)}). Scale it down.") from None
    except Exception as error:  # a decoder may raise anything
        raise InputError(f"Cannot read image {name} ({one_line(error)}). Check that the file is whole.") from None


def _open(name: str) -> IO[bytes]:
    if is_url(name):
        return io.BytesIO(name.body) if isinstance(name, Fetched) else download(name)
    path = os.path.expanduser(name)
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        os.scandir(path).close()  # one that may not be read says so
        raise InputError(f"{name} is a folder. Name one image in it.")
    if not stat.S_ISREG(mode):  # opening a pipe waits for a writer
        raise InputError(f"{name} is a pipe or a device. Save the image as a file.")
    return open(path, "rb")


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _identify(file: IO[bytes]) -> Image.Image:
    """`Image.open` refuses a 200-megapixel photo, unless its limit is raised for the whole process."""
    _register_formats()
    prefix = file.read(16)
    for kind, (factory, accepts) in sorted(Image.OPEN.items(), key=lambda item: item[1][1] is None):
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # not this format after all
            verdict = kind not in _RUN_PROGRAMS and (accepts is None or accepts(prefix))
            if verdict and not isinstance(verdict, str):
                file.seek(0)
                return factory(file, "")
    raise UnidentifiedImageError


@cache
def _register_formats() -> None:
    Image.init()
    with contextlib.suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
