"""Turns any kind of pixels into 8-bit RGB."""

import sys
from typing import Any

import numpy as np
from PIL import Image

from accel_detr.errors import InputError

_OVERSHOOT = 1.1  # interpolation and filters pass white a little
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a TIFF's tag and its value
_BITS, _PLANAR = 258, 284
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}


def from_array(pixels: Any) -> Image.Image:
    """A copy of an array or tensor: [H,W], [H,W,C] or [C,H,W], in integers or in floats from 0 to 1 or to 255."""
    is_tensor = hasattr(pixels, "detach")
    if is_tensor:
        pixels = (pixels.float() if pixels.is_floating_point() else pixels).detach().cpu().numpy()
    shape = list(pixels.shape)
    if pixels.ndim == 3 and shape[0] in (1, 3, 4) and (is_tensor or shape[2] not in (1, 3, 4)):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if (
        not pixels.size
        or pixels.dtype.kind not in "buif"
        or pixels.shape[2:] not in ((), (3,), (4,))
        or pixels.ndim < 2
    ):
        raise InputError(
            f"An image must be [H,W], [H,W,C] or [C,H,W] with 1, 3 or 4 channels, not {pixels.dtype} {shape}."
        )
    if pixels.dtype != np.uint8:
        low, high = float(pixels.min()), float(pixels.max())
        is_fraction = pixels.dtype.kind in "bf" and high <= _OVERSHOOT
        white = _white_of_sensor(high) if pixels.dtype == np.uint16 else 1 if is_fraction else 255
        if not (1 - _OVERSHOOT) * min(white, high) <= low <= high <= _OVERSHOOT * white:
            raise InputError(f"This image's values run from {low:g} to {high:g}. Pass it without normalisation.")
        pixels = (pixels * np.float32(255 / white)).round().clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8, order="C"))


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit(image)
    if image.has_transparency_data:  # transparent pixels often hide black or noise
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    pixels = np.asarray(image, dtype=np.float32)
    known = np.isfinite(pixels)
    low, high = (float(pixels.min(where=known, initial=0)), float(pixels.max(where=known, initial=0)))
    if image.mode.startswith("I;16") and high == 65535 and (pixels == high).mean() < 0.001:  # hot or dead pixels
        high = float(pixels.max(where=pixels < high, initial=0))
    black, white = (0, _white_of_sensor(high)) if image.mode.startswith("I;16") else _range_of(low, high, image.mode)
    gain = 255 / (white - black)
    levels = (np.where(known, pixels, black) * gain - black * gain).round().clip(0, 255).astype(np.uint8)
    is_negative = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO  # Pillow minds it up to 8 bits
    return Image.fromarray(255 - levels if is_negative else levels)


def _white_of_sensor(peak: float) -> int:
    """Sensors store 8 to 14 bits in 16, and the file does not say how many."""
    bits = max(8, int(peak).bit_length())
    return 2 ** (bits if bits <= 14 else 16) - 1


def _range_of(low: float, high: float, mode: str) -> tuple[float, float]:
    """Black and white, for floats and 32-bit integers: a usual range if one fits, and else the picture's own."""
    if low < (1 - _OVERSHOOT) * high:
        return (-1, 1) if max(-low, high) <= _OVERSHOOT else (low, high)
    if high <= _OVERSHOOT:
        return 0, 1
    white = _white_of_sensor(high / _OVERSHOOT if mode == "F" else high)
    is_usual = (white / 4 if mode == "F" else 0) <= high <= _OVERSHOOT * white
    return 0, white if is_usual else high


def is_deep_colour(image: Any) -> bool:
    """Whether a file that is not yet decoded has 16 bits for each colour. Pillow keeps the high 8."""
    is_deep = 16 in getattr(image, "tag_v2", {}).get(_BITS, ())
    return image.mode in ("RGB", "RGBA") and (is_deep or any(_raw_mode(t)[-4:] in _OTHER_BYTE for t in image.tile))


def with_low_bytes(image: Any, twin: Any) -> Image.Image:
    """`image`, scaled from its true depth. `twin` is the same file opened again, and is decoded for the low bytes."""
    is_planar, is_raw = getattr(image, "tag_v2", {}).get(_PLANAR) == 2, image.tile[0][0] == "raw"
    high = np.asarray(image)
    is_bright = high[..., :3].max() >= 64
    if is_planar and (is_raw or not is_bright):
        raise OSError("Pillow misreads 16-bit colours in separate planes; save them interleaved")
    if is_bright:
        return image
    mode = _raw_mode(twin.tile[0])
    other = "RGBA" if mode == "LA;16B" else mode[:-4] + _OTHER_BYTE[mode[-4:]]
    twin.tile = [_with_raw_mode(tile, other) for tile in twin.tile]
    levels = high[..., :3].astype(np.uint16) << 8 | np.asarray(twin)[..., [1, 1, 1] if mode == "LA;16B" else [0, 1, 2]]
    pixels = high.copy()
    pixels[..., :3] = (levels * np.float32(255 / _white_of_sensor(levels.max()))).round()
    pixels[..., 3:] = pixels[..., 3:] if high[..., 3:].max(initial=0) >= 64 else 255  # alpha has as few bits
    image.paste(Image.fromarray(pixels))
    return image


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def _with_raw_mode(tile: Any, mode: str) -> Any:
    parts = (*tile[:3], (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode)
    return tile._make(parts) if hasattr(tile, "_make") else parts  # named from Pillow 11 on
