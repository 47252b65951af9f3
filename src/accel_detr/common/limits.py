"""The ranges of the numbers that users choose, and how to tell that memory has run out."""

import math
from typing import Any

from accel_detr.errors import InputError

#: Of a picture as a model sees it.
LONGEST_SIDE = 2**15
#: Of a picture or a frame as it is stored.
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


def check_whole_numbers(least: int | None = None, **values: Any) -> None:
    """None passes. `least` takes the place of each one's usual minimum."""
    for name, value in values.items():
        lowest, highest = _RANGES.get(name, (1, math.inf))
        lowest = lowest if least is None else least
        if value is not None and (not isinstance(value, int) or not lowest <= value <= highest):
            most = f", and at most {highest}" if highest < math.inf else ""
            raise InputError(
                f"{name} must be a whole number of {lowest} or more{most}, not {value!r} (--{name.replace('_', '-')})."
            )


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on GPUs only."""
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "not enough memory")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))
