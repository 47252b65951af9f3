"""Turns a video's frames into the upright RGB pictures that a player shows."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from accel_detr.media.images import Decoding, check_size
from accel_detr.media.levels import to_8_bit
from accel_detr.media.video import hdr
from accel_detr.media.video.opening import pyav


class Frame(NamedTuple):
    #: Its place in the file, from 0. Of a live source, among the frames that have arrived.
    number: int
    #: Seconds since the first frame.
    time: float
    image: Image.Image
    #: A pixel's width over its height.
    pixel_aspect: float = 1.0
    #: How many frames of a live source were passed over before it, because the reader was busy.
    dropped: int = 0


class FrameConverter:
    """Converts the frames of one video."""

    def __init__(self, name: str, decoding: Decoding) -> None:
        self._name, self._decoding = name, decoding
        self._reformatter = pyav().video.reformatter.VideoReformatter()

    def __call__(self, decoded: Any, number: int, time: float, pixel_aspect: float) -> Frame:
        check_size(f"A frame of {self._name}", (decoded.width, decoded.height), self._decoding.max_pixels)
        if decoded.format.name in ("gray16le", "gray16be"):  # thermal cameras use few of those bits
            pixels = to_8_bit(decoded.to_ndarray(), self._decoding.levels)[..., None].repeat(3, 2)
        else:
            pixels = self._reformatter.reformat(decoded, format="rgb24").to_ndarray()
        matrix = decoded.side_data.get("DISPLAYMATRIX")
        if matrix is not None:
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = a x + c y, and y' = b x + d y
            if abs(b) > abs(a):
                pixels, a, d = pixels.swapaxes(0, 1), c, b
                pixel_aspect = 1 / pixel_aspect
            if d < 0:
                pixels = np.flipud(pixels)
            if a < 0:
                pixels = np.fliplr(pixels)
        image = Image.fromarray(np.ascontiguousarray(pixels))
        if decoded.color_trc in (hdr.PQ, hdr.HLG):
            image = image.filter(hdr.tone_map(int(decoded.color_trc), decoded.color_primaries == hdr.BT2020))
        return Frame(number, round(time, 6) + 0.0, image, pixel_aspect)  # the sum turns -0.0 into 0.0


def pixel_aspect_of(stream: Any) -> float:
    return float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
