"""Turns any kind of pixels into 8-bit RGB."""

from typing import Any

import numpy as np
from PIL import Image

from accel_detr.errors import InputError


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
        white = 65535 if pixels.dtype == np.uint16 else 1 if pixels.dtype.kind in "bf" and high <= 1.1 else 255
        if not -0.1 * min(white, high) <= low <= high <= 1.1 * white:  # interpolation overshoots a little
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
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    peak = float(pixels.max())
    usual_whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((level for level in usual_whites if peak <= level), peak)
    return Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))
