"""Turns any kind of pixels into 8-bit RGB."""

import sys
from typing import Any

import numpy as np
from PIL import Image

from accel_detr.errors import InputError
from accel_detr.media.levels import OVERSHOOT, Levels, to_8_bit
from accel_detr.media.tiff import no_data_value

_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a TIFF's tag and its value
_BITS, _PLANAR = 258, 284
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}


def from_array(pixels: Any, levels: Levels | None = None, bgr: bool = False) -> Image.Image:
    """Return a copy of an array or tensor: [H,W], [H,W,C] or [C,H,W], in integers, or floats up to 1 or 255."""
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
    if bgr and pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    if pixels.dtype == np.uint16 or (levels and pixels.dtype not in (np.uint8, np.bool_)):
        pixels = _scaled_bands(pixels, levels)
    elif pixels.dtype != np.uint8:
        low, high = float(pixels.min()), float(pixels.max())
        white = 1 if pixels.dtype.kind in "bf" and high <= OVERSHOOT else 255
        if not (1 - OVERSHOOT) * min(white, high) <= low <= high <= OVERSHOOT * white:
            raise InputError(
                f"This image's values run from {low:g} to {high:g}. Pass it without normalisation, or name its levels."
            )
        pixels = (pixels * np.float32(255 / white)).round().clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8, order="C"))


def _scaled_bands(pixels: np.ndarray, levels: Levels | None, no_data: float | None = None) -> np.ndarray:
    """Scale a deep picture to 8 bits. A fourth band is kept only where it is a 16-bit alpha."""
    if pixels.shape[2:] != (4,):
        return to_8_bit(pixels, levels, no_data)
    colours = to_8_bit(pixels[..., :3], levels, no_data)
    if pixels.dtype != np.uint16 or pixels[..., 3].max() < 65535:
        return colours
    return np.dstack([colours, (pixels[..., 3] >> 8).astype(np.uint8)])


def to_rgb(image: Image.Image, levels: Levels | None = None) -> Image.Image:
    """Return the picture in 8-bit RGB. Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    if image.mode.startswith(("I", "F")):
        grey = to_8_bit(np.asarray(image), levels, no_data_value(image))
        is_negative = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO  # Pillow minds it up to 8 bits
        image = Image.fromarray(255 - grey if is_negative else grey)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        # A band in which no pixel is opaque is no alpha, but infrared, depth or padding.
        if image.getchannel("A").getextrema()[1] == 255:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)  # it often hides noise
    return image if image.mode == "RGB" else image.convert("RGB")


def is_deep_colour(image: Any) -> bool:
    """Tell whether a file that is not yet decoded has 16 bits for each colour. Pillow keeps the high 8."""
    is_deep = 16 in getattr(image, "tag_v2", {}).get(_BITS, ())
    return image.mode in ("RGB", "RGBA") and (is_deep or any(_raw_mode(t)[-4:] in _OTHER_BYTE for t in image.tile))


def with_low_bytes(image: Any, twin: Any, levels: Levels | None = None) -> Image.Image:
    """Return `image`, scaled from its true depth. `twin` is the same file opened again, and gives the low bytes."""
    is_planar, is_raw = getattr(image, "tag_v2", {}).get(_PLANAR) == 2, image.tile[0][0] == "raw"
    no_data, mode = no_data_value(image), _raw_mode(twin.tile[0])
    high = np.asarray(image)
    if is_planar and (is_raw or np.quantile(high[..., :3], 0.99) < 64):
        raise OSError("Pillow misreads 16-bit colours in separate planes; save them interleaved")
    if is_planar or mode.startswith("RGBa"):  # Pillow gives no low bytes of those
        low = high
    elif mode == "LA;16B":
        twin.tile = [_with_raw_mode(tile, "RGBA") for tile in twin.tile]
        low = np.asarray(twin)[..., [1, 1, 1, 3]]
    else:
        twin.tile = [_with_raw_mode(tile, mode[:-4] + _OTHER_BYTE[mode[-4:]]) for tile in twin.tile]
        low = np.asarray(twin)
    scaled = _scaled_bands(high.astype(np.uint16) << 8 | low, levels, no_data)
    image.paste(Image.fromarray(scaled).convert(image.mode))
    return image


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def _with_raw_mode(tile: Any, mode: str) -> Any:
    parts = (*tile[:3], (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode)
    return tile._make(parts) if hasattr(tile, "_make") else parts  # named from Pillow 11 on
