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
#: With fewer channels in or out, most of a tile is padding. In bf16 it still wins, since Intel's vectors are slow.
_FEWEST_FOR_MATRIX_UNITS = 32
#: The libraries and formats whose rows for matrix units have given a wrong result.
_distrusted: set[tuple[ctypes.CDLL, str]] = set()


class KernelRow(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_char_p, "format instructions"),
        *fields(ctypes.c_int64, "input_bits tile_rows tile_columns"),
        *fields(_FUNCTION, "panel_bytes pack convolve_workspace convolve"),
        ("repeat_product", ctypes.CFUNCTYPE(ctypes.c_double)),
        *fields(_FUNCTION, "attention_workspace attention linear_workspace linear ask_for_matrix_units"),
    )


@cache
def _rows_of(library: ctypes.CDLL) -> list[KernelRow]:
    table = ctypes.pointer(KernelRow.in_dll(library, "kernel_table"))
    return list(itertools.takewhile(lambda row: row.format, map(table.__getitem__, itertools.count())))


def rows() -> list[KernelRow]:
    """Return the rows of the kernel table. Operators name a row by its index in this list. The first is fp32."""
    return _rows_of(native.library())


def places_of(number_format: str) -> list[int]:
    """Return the indices of the format's rows for vector instructions."""
    return [place for place in _all_of(number_format) if not rows()[place].ask_for_matrix_units]


def _all_of(number_format: str) -> list[int]:
    return [place for place, row in enumerate(rows()) if row.format == number_format.encode()]


def matrix_row(number_format: str) -> int | None:
    """Return the index of the format's row for matrix units, if this process may use them."""
    library = native.library()
    return None if (library, number_format) in _distrusted else _matrix_row(library, number_format)


@cache
def _matrix_row(library: ctypes.CDLL, number_format: str) -> int | None:
    for place in _all_of(number_format):
        ask = rows()[place].ask_for_matrix_units
        if ask and ask():
            return place
    return None


def distrust_matrix_row(number_format: str) -> None:
    _distrusted.add((native.library(), number_format))


def fastest(number_format: str) -> int:
    """Return the index of the row that large products take."""
    place = matrix_row(number_format)
    return places_of(number_format)[-1] if place is None else place


def for_product(number_format: str, channels: int, columns: int, takes_narrow: bool = True) -> int:
    """Return the index of the row for a product whose taps each read pixels of this many channels."""
    place = matrix_row(number_format)
    if place is not None and (number_format == "bf16" or min(channels, columns) >= _FEWEST_FOR_MATRIX_UNITS):
        return place
    return best(number_format, columns, takes_narrow)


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
