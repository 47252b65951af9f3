"""The host's share of the work on one image: decoding, resizing and padding."""

import os
import time
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from accel_detr.checkpoints.preprocessing import Preprocessing
from accel_detr.common.limits import LONGEST_SIDE, MAX_PIXELS
from accel_detr.data.download import IsAStreamError
from accel_detr.data.images import ImageInput, Size, check_size, fetched, file_behind
from accel_detr.data.pixels import from_array, to_rgb
from accel_detr.data.resizing import resize
from accel_detr.data.source import Source
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError, one_line


class Prepared(NamedTuple):
    #: Yet without boxes.
    result: Detections
    #: [H,W,3] uint8, the picture in its top left corner. None if there is an error.
    canvas: Tensor | None = None
    size: Size = (0, 0)


def is_one_image(value: Any) -> bool:
    return (
        isinstance(value, str | os.PathLike | Source | bytes | bytearray | Image.Image)
        or hasattr(value, "read")
        or getattr(value, "ndim", 4) < 4
    )


def take(image: Any, max_pixels: int = MAX_PIXELS) -> ImageInput | InputError:
    """Copies an image in memory at once, since a video reader may reuse it for the next frame."""
    try:
        if isinstance(image, str | os.PathLike | Source | bytes):
            return image
        if isinstance(image, bytearray) or hasattr(image, "read"):
            return bytes(image if isinstance(image, bytearray) else image.read())
        if isinstance(image, Image.Image):
            check_size("This image", image.size, max_pixels)  # copying would decode it
            # A copy lacks a TIFF's tags.
            return file_behind(image) or (to_rgb(image) if image.format == "TIFF" else image).copy()
        if hasattr(image, "ndim"):
            return from_array(image)
        return InputError(
            f"An image must be a path, URL, bytes, PIL image, array or tensor, not {type(image).__name__}."
        )
    except InputError as error:
        return error
    except Exception as error:  # a decoder may raise anything
        return InputError(f"Cannot read this image ({one_line(error)}). Check that it is whole and still open.")


def name_of(image: ImageInput | InputError) -> str | None:
    """Return the name that an image's result shows. One that was given in memory has none."""
    return Source.of(image).name if isinstance(image, str | os.PathLike | Source) else None


def failure(name: str | None, error: InputError) -> Detections:
    """Return the result of an image that cannot be used."""
    return Detections(error.name if isinstance(error, IsAStreamError) else name, error=str(error))


def prepare(given: ImageInput | InputError, settings: Preprocessing, max_pixels: int = MAX_PIXELS) -> Prepared:
    name = name_of(given)
    start = time.perf_counter()
    try:
        if isinstance(given, InputError):
            raise given
        source = fetched(given)
        image, original = settings.read(source, max_pixels)
        if max(size := settings.sizing.resized(original)) > LONGEST_SIDE:
            raise InputError(
                f"The model would see {name or 'this image'} at {size[0]}x{size[1]} pixels, and takes {LONGEST_SIDE} "
                "on a side. Choose a smaller size (--size)."
            )
    except InputError as error:
        return Prepared(failure(name, error))
    decoded = time.perf_counter()

    canvas = pixels = resize(image, size, settings.resample, settings.antialias)
    if (bucket := settings.sizing.canvas(size)) != size:
        canvas = pixels.new_zeros(bucket[1], bucket[0], 3)
        canvas[: size[1], : size[0]] = pixels
    timings = {"decode": 1000 * (decoded - start), "resize": 1000 * (time.perf_counter() - decoded)}
    return Prepared(Detections(name, *original, timings=timings, source=source), canvas, size)
