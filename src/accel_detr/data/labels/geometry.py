"""Makes upright boxes in the picture's own pixels from what was drawn."""

import math
from collections.abc import Callable

from accel_detr.data.images import MAX_SIDE, Header
from accel_detr.data.labels.dataset import Box
from accel_detr.errors import InputError


def to_upright(path: str, header: Header, width: float, height: float, adjustments: list[str]) -> Callable[[Box], Box]:
    """The stated size shows whether the labeller saw the picture upright, and at the size of the file."""
    if min(width, height) <= 0 or (width, height) == header.size:
        return lambda box: box
    if not 1 <= min(width, height) <= max(width, height) <= MAX_SIDE:
        raise InputError(f"it is stated to be {width:g}x{height:g}, which no picture is")
    orientation = (
        header.orientation if header.orientation > 4 and (width > height) != (header.size[0] > header.size[1]) else 1
    )
    if orientation == 1 and abs(math.log(width / height * header.size[1] / header.size[0])) > 0.05:
        raise InputError(f"it is stated to be {width:g}x{height:g}, but {path} is {header.size[0]}x{header.size[1]}")
    how = "turned with its EXIF rotation" if orientation > 1 else "scaled to the file's size"
    adjustments.append(f"{path} was labelled at {width:g}x{height:g}; its boxes were {how}")

    def moved(box: Box) -> Box:
        xs, ys = [x / width for x in box[0::2]], [y / height for y in box[1::2]]
        xs, ys = (ys, xs) if orientation > 1 else (xs, ys)
        left, right = sorted(header.size[0] * (1 - x if orientation in (6, 7) else x) for x in xs)
        top, bottom = sorted(header.size[1] * (1 - y if orientation in (7, 8) else y) for y in ys)
        return left, top, right, bottom

    return moved


def around_turned(left: float, top: float, width: float, height: float, degrees: float) -> Box:
    """The left, top, width and height of what encloses a box that is turned about its centre."""
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    wide, high = width * cos + height * sin, width * sin + height * cos
    return left + (width - wide) / 2, top + (height - high) / 2, wide, high
