"""The numbers, ids and flags in a file of labels, however they are spelt."""

import math
import re
import reprlib
from typing import Any

from accel_detr.errors import InputError


def shown(value: Any) -> str:
    return reprlib.repr(value)[:200]


def is_set(flag: Any) -> bool:
    return isinstance(flag, str | int | float) and str(flag).lower() in ("1", "1.0", "true")


def as_id(value: Any) -> str:
    """Return an id as text, so that 7, 7.0 and "7" are one id. A value that cannot be an id gives ""."""
    if type(value) is int:
        return str(value)
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip()) if isinstance(value, str | int | float) else ""


def finite(value: Any, what: str) -> float:
    try:
        number = float(value)
        if math.isfinite(number):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"its {what} holds {shown(value)}, which is not a finite number")
