"""The rows of csrc/table.cpp that were built for this CPU."""

import ctypes
import itertools
from functools import cache

from accel_detr.cpu import native
from accel_detr.cpu.native import fields


class KernelRow(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_char_p, "format instructions"),
        *fields(ctypes.c_int64, "tile_rows tile_columns"),
        # Like the library's own functions, these take whatever arguments they are given.
        *fields(
            ctypes.CFUNCTYPE(ctypes.c_int64), "pack convolve linear_workspace linear attention_workspace attention"
        ),
    )


@cache
def _rows_of(library: ctypes.CDLL) -> list[KernelRow]:
    table = ctypes.pointer(KernelRow.in_dll(library, "kernel_table"))
    return list(itertools.takewhile(lambda row: row.format, map(table.__getitem__, itertools.count())))


def rows() -> list[KernelRow]:
    """The first is fp32."""
    return _rows_of(native.library())
