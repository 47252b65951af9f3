"""The ranges of the numbers that users choose, and how to tell that memory has run out."""

import math
import numbers
from typing import Any

from accel_detr.errors import InputError

#: The longest side of a picture as a model sees it.
LONGEST_SIDE = 2**15
#: The most pixels of a picture or a frame as it is stored.
MAX_PIXELS = 300_000_000
_RANGES = {
    "max_pixels": (1, MAX_PIXELS),
    "size": (32, LONGEST_SIDE // 2),
    "tile": (64, LONGEST_SIDE),
    "batch_size": (1, 2**16),
    "seed": (0, 2**32 - 1),
    "workers": (1, 1024),
    "max_detections": (11, math.inf),
}


def whole_number(name: str, value: Any, least: int | None = None) -> int | None:
    """Return an option as an int, or None for None. `least` takes the place of its usual minimum."""
    if value is None:
        return None
    lowest, highest = _RANGES.get(name, (1, math.inf))
    if least is not None:
        lowest = least
    if isinstance(value, numbers.Integral) and lowest <= int(value) <= highest:
        return int(value)
    most = f", and at most {highest}" if highest < math.inf else ""
    flag = "--" + name.replace("_", "-")
    raise InputError(f"{name} must be a whole number of {lowest} or more{most}, not {value!r} ({flag}).")


def check_whole_numbers(least: int | None = None, **values: Any) -> None:
    """Refuse any of these options that `whole_number` refuses."""
    for name, value in values.items():
        whole_number(name, value, least)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether memory has run out. torch has a class for that on GPUs only."""
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "not enough memory")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))
