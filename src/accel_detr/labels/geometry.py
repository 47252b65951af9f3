"""Makes upright boxes in the picture's own pixels from what was drawn."""

import math
from collections.abc import Callable

from accel_detr.errors import InputError
from accel_detr.labels.builder import Collector
from accel_detr.labels.dataset import Box
from accel_detr.media.images import MAX_SIDE, Header

Move = Callable[[Box], Box]
#: The EXIF orientations in which the upright picture's x, and its y, runs against the stored one's.
_MIRRORS_X, _MIRRORS_Y = (2, 3, 6, 7), (3, 4, 7, 8)


def to_upright(path: str, header: Header, width: float, height: float, collector: Collector) -> Move:
    """Return a function that moves boxes onto the upright picture.

    A stated size can show that they were drawn on a rotated or scaled one.
    """
    is_stated = min(width, height) > 0
    if is_stated and not 1 <= min(width, height) <= max(width, height) <= MAX_SIDE:
        raise InputError(f"it is stated to be {width:g}x{height:g}, which no picture is")
    shows_turn = is_stated and header.orientation > 4 and width != height
    if shows_turn:
        is_stored = (width > height) != (header.size[0] > header.size[1])
    else:
        is_stored = _is_said_to_be_stored(path, header, collector)
    orientation = header.orientation if is_stored else 1
    seen = header.size[::-1] if orientation > 4 else header.size
    if not is_stated:
        width, height = seen
    if orientation == 1 and (width, height) == seen:
        return lambda box: box
    if abs(math.log(width / height * seen[1] / seen[0])) > 0.05:
        raise InputError(f"it is stated to be {width:g}x{height:g}, but {path} is {header.size[0]}x{header.size[1]}")
    if shows_turn or (width, height) != seen:
        how = "turned with its EXIF rotation" if is_stored else "scaled to the file's size"
        collector.adjustments.append(f"{path} was labelled at {width:g}x{height:g}; its boxes were {how}")
    return _move(width, height, orientation, header.size)


def from_fractions(path: str, header: Header, collector: Collector) -> Move:
    """Return a function that turns boxes in fractions of the picture into upright ones in pixels."""
    return _move(1, 1, header.orientation if _is_said_to_be_stored(path, header, collector) else 1, header.size)


def _is_said_to_be_stored(path: str, header: Header, collector: Collector) -> bool:
    boxes_on = collector.reading.boxes_on
    if header.orientation != 1 and boxes_on is None:
        collector.remark(
            "{} labelled images, such as {}, have an EXIF rotation. Their boxes are taken to lie on the upright "
            "picture. Pass --boxes-on stored if they were drawn without it, and else --boxes-on upright",
            path,
        )
    return boxes_on == "stored"


def _move(width: float, height: float, orientation: int, size: tuple[int, int]) -> Move:
    def moved(box: Box) -> Box:
        xs, ys = [x / width for x in box[0::2]], [y / height for y in box[1::2]]
        if orientation > 4:
            xs, ys = ys, xs
        left, right = sorted(size[0] * (1 - x if orientation in _MIRRORS_X else x) for x in xs)
        top, bottom = sorted(size[1] * (1 - y if orientation in _MIRRORS_Y else y) for y in ys)
        return left, top, right, bottom

    return moved


def around_turned(left: float, top: float, width: float, height: float, degrees: float) -> Box:
    """Return the left, top, width and height of the box that encloses one rotated about its centre."""
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    wide, high = width * cos + height * sin, width * sin + height * cos
    return left + (width - wide) / 2, top + (height - high) / 2, wide, high
