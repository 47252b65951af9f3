"""Scales deep pictures to 8 bits. A file does not say which of its levels is white, so its own values decide."""

import math
from functools import reduce
from typing import Any

import numpy as np

from accel_detr.errors import InputError

#: The values that become black and white.
Levels = tuple[float, float]

#: Interpolation and filters pass white a little.
OVERSHOOT = 1.1
#: The bulk lacks this share of the pixels at each end.
_TAIL = 0.002
#: A bulk that fills less of the usual range is stretched to black and white.
_NARROW = 0.25
_SAMPLES = 250_000
_FEWEST_LEVELS = 16
#: Values that fill a square with this side are an object, however rare they are, and no hot pixels.
_BLOCK = 3


def checked_levels(levels: Any) -> Levels | None:
    """Return a user's levels as two floats."""
    if levels is None:
        return None
    try:
        black, white = map(float, levels)
    except (TypeError, ValueError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise InputError(f"levels must be two numbers, black's and a higher one for white, not {levels!r} (--levels).")
    return black, white


def to_8_bit(values: np.ndarray, levels: Levels | None = None, no_data: float | None = None) -> np.ndarray:
    """Return the values from 0 to 255. Those that are missing become black."""
    pixels = values.astype(np.float32)
    known = np.isfinite(pixels)
    if no_data is not None:
        with np.errstate(over="ignore"):
            known &= pixels != np.float32(no_data)
    black, white = levels or _levels_of(np.where(known, pixels, np.float32(np.nan)), values.dtype)
    gain = 255 / (white - black)
    pixels = np.where(known, pixels, np.float32(black)).clip(black, white)
    return (pixels * gain - black * gain).round().clip(0, 255).astype(np.uint8)


def _levels_of(pixels: np.ndarray, dtype: np.dtype) -> Levels:
    """Return black and white for a picture whose missing values are NaN."""
    low, high = _bulk_of(pixels)
    black, white = _usual_range(min(low, 0), max(high, 0), dtype)
    if 0 < high - low < _NARROW * (white - black):  # as from a thermal camera
        return low, high
    return black, white


def _bulk_of(pixels: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest value, without hot pixels, a saturated patch or a fill."""
    values = pixels[~np.isnan(pixels)]
    if not values.size:
        return 0.0, 0.0
    sample = values[:: values.size // _SAMPLES + 1].astype(np.float64)
    darkest, brightest = _extremes_of_blocks(pixels)
    # A saturated patch or a fill has one extreme value, and may be of any size.
    lowest, highest = sample.min(), sample.max()
    inner = sample[(sample > lowest) & (sample < highest)]
    if inner.size > 0.02 * sample.size and np.unique(inner).size >= _FEWEST_LEVELS:
        sample = inner
        is_inner = (darkest > lowest) & (brightest < highest)
    else:
        is_inner = ~np.isnan(darkest)
    low, high = np.quantile(sample, [_TAIL, 1 - _TAIL])
    if is_inner.any():
        low = min(low, brightest[is_inner].min())
        high = max(high, darkest[is_inner].max())
    spread = high - low
    if spread > 0:
        values = values[(values >= low - spread) & (values <= high + spread)]
    return float(values.min()), float(values.max())


def _extremes_of_blocks(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's lowest value and its highest, band by band. They are NaN if one is missing."""
    rows, columns = (side - side % _BLOCK for side in pixels.shape[:2])
    parts = [pixels[y:rows:_BLOCK, x:columns:_BLOCK] for y in range(_BLOCK) for x in range(_BLOCK)]
    return reduce(np.minimum, parts), reduce(np.maximum, parts)


def _usual_range(low: float, high: float, dtype: np.dtype) -> Levels:
    """Return a range that such files often have, if one fits, and else the picture's own."""
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 0, _white_of_sensor(high)
    if low < (1 - OVERSHOOT) * high:
        return (-1, 1) if max(-low, high) <= OVERSHOOT else (low, high)
    if high <= OVERSHOOT:
        return 0, 1
    is_float = dtype.kind == "f"
    white = _white_of_sensor(high / OVERSHOOT if is_float else high)
    is_usual = (white / 4 if is_float else 0) <= high <= OVERSHOOT * white
    return 0, white if is_usual else high


def _white_of_sensor(peak: float) -> int:
    """Return the largest value of the fewest bits that hold the peak. Sensors store 8 to 14 bits in 16."""
    bits = max(8, int(peak).bit_length())
    return 2 ** (bits if bits <= 14 else 16) - 1
