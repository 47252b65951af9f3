"""Maps HDR video to the ordinary colours that models have learnt from.

The formulas are those of ITU-R BT.2100, and the level of white is that of BT.2408. FFmpeg's own mapping takes seconds
to set up for each video, and either clips the highlights or darkens everything else.
"""

from functools import cache

import numpy as np
from PIL import ImageFilter

#: FFmpeg's numbers for the two transfer functions of HDR, and for BT.2020's primaries.
PQ, HLG, BT2020 = 16, 18, 9
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
#: Light up to this share of white stays as it is. All that is brighter is squeezed into the rest.
_KNEE = 0.6
_GAMMA = 2.4
_TABLE_SIDE = 65


@cache
def tone_map(transfer: int, has_wide_gamut: bool) -> ImageFilter.Color3DLUT:
    """Return a filter that turns an RGB picture in PQ or HLG into one in BT.709."""
    levels = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    signal = np.stack([red, green, blue], -1).reshape(-1, 3)
    nits = _nits_of_pq(signal) if transfer == PQ else _nits_of_hlg(signal)
    light = nits / _WHITE_NITS
    if has_wide_gamut:
        light = (light @ _BT2020_TO_BT709.T).clip(min=0)
    mapped = _with_soft_highlights(light) ** (1 / _GAMMA)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, mapped.astype(np.float32))


def _nits_of_pq(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _nits_of_hlg(signal: np.ndarray) -> np.ndarray:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return _HLG_PEAK_NITS * scene * (scene @ _LUMINANCE)[:, None] ** 0.2


def _with_soft_highlights(light: np.ndarray) -> np.ndarray:
    """Bring each colour below 1. Its channels are scaled alike, so it keeps its hue."""
    peak = light.max(1, keepdims=True).clip(min=_KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    squeezed = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    return light * squeezed / peak
