"""Writes pictures as H.264 in an MP4 file that a browser plays."""

import os
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from accel_detr.data.video.decoding import pyav

_TICKS = 90_000
_BT709, _LIMITED_RANGE = 1, 1


class VideoWriter:
    """Each picture shows at its own time, so a stride or a variable rate leaves the pace as it was."""

    def __init__(self, path: Path) -> None:
        self._container = pyav().open(f"file:{os.path.abspath(path)}", "w", "mp4", {"movflags": "+faststart"})
        self._stream: Any = None
        self._tick, self._gap = -1, _TICKS // 25

    def add(self, image: Image.Image, time: float) -> None:
        stream = self._stream = self._stream or self._new_stream(image)
        if image.size == (stream.width - image.width % 2, stream.height - image.height % 2):
            image = image.crop((0, 0, stream.width, stream.height))
        frame = pyav().VideoFrame.from_image(image)
        frame = frame.reformat(
            stream.width, stream.height, "yuv420p", dst_colorspace=_BT709, dst_color_range=_LIMITED_RANGE
        )
        tick = max(self._tick + 1, round(time * _TICKS))
        self._tick, self._gap = tick, tick - self._tick if self._tick >= 0 else self._gap
        frame.pts, frame.time_base = tick, Fraction(1, _TICKS)
        self._write(frame)

    def _new_stream(self, image: Image.Image) -> Any:
        # B-frames would leave the length of a file with uneven times short of its last frames.
        stream = self._container.add_stream("libx264", 30, {"preset": "veryfast", "crf": "21", "bf": "0", "g": "60"})
        stream.width, stream.height = (side + side % 2 for side in image.size)  # colour has half the resolution
        stream.pix_fmt, codec = "yuv420p", stream.codec_context
        stream.time_base = codec.time_base = Fraction(1, _TICKS)
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        return stream

    def _write(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._gap  # only the last one's counts
            self._container.mux(packet)

    def close(self) -> None:
        with self._container:
            if self._stream:
                self._write(None)
