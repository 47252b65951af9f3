"""The rows of csrc/table.cpp that were built for this CPU."""

import ctypes
import itertools
import math
from functools import cache

from accel_detr.cpu import native
from accel_detr.cpu.native import fields

# Like the library's own functions, these take whatever arguments they are given.
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64)
_NARROW_COST = 1.25


class KernelRow(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_char_p, "format instructions"),
        *fields(ctypes.c_int64, "input_bits tile_rows tile_columns"),
        *fields(_FUNCTION, "panel_bytes pack convolve_workspace convolve"),
        ("repeat_product", ctypes.CFUNCTYPE(ctypes.c_double)),
        *fields(_FUNCTION, "attention_workspace attention linear_workspace linear"),
    )


@cache
def _rows_of(library: ctypes.CDLL) -> list[KernelRow]:
    table = ctypes.pointer(KernelRow.in_dll(library, "kernel_table"))
    return list(itertools.takewhile(lambda row: row.format, map(table.__getitem__, itertools.count())))


def rows() -> list[KernelRow]:
    """Return the rows of the kernel table. Operators name a row by its index in this list. The first is fp32."""
    return _rows_of(native.library())


def places_of(number_format: str) -> list[int]:
    return [place for place, row in enumerate(rows()) if row.format == number_format.encode()]


def best(number_format: str, columns: int, takes_narrow: bool = True) -> int:
    """Return the index of the format's row that wastes the least on these columns. Of equal ones, take the widest."""
    return _best(native.library(), number_format, columns, takes_narrow)


@cache
def _best(library: ctypes.CDLL, number_format: str, columns: int, takes_narrow: bool) -> int:
    def cost(place: int) -> tuple[float, int]:
        width = rows()[place].tile_columns
        padded = columns + -columns % width
        if width < rows()[0].tile_columns:  # one vector wide, with a load for each multiply-add
            return padded * _NARROW_COST if takes_narrow else math.inf, -width
        return padded, -width

    return min(places_of(number_format), key=cost)
