"""Writes pictures as H.264 in an MP4 file that a browser plays."""

import contextlib
import os
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from accel_detr.media.video.opening import pyav

_TICKS = 90_000
_BT709, _LIMITED_RANGE = 1, 1
_FRAGMENT_MICROSECONDS = 500_000


class VideoWriter:
    """Writes a file that plays once it is closed.

    Each picture shows at its own time, so a stride or a variable rate leaves the pace as it was.
    """

    # B-frames would leave the length of a file with uneven times short of its last frames.
    _encoder_options: ClassVar[dict[str, str]] = {"preset": "veryfast", "crf": "21", "bf": "0", "g": "60"}

    def __init__(self, path: Path, comment: str = "", pixel_aspect: float = 1.0) -> None:
        self._container = self._open(path)
        self._container.metadata["comment"] = comment
        self._pixel_aspect = Fraction(pixel_aspect).limit_denominator(10_000)
        self._stream: Any = None
        self._tick, self._gap = -1, _TICKS // 25

    def _open(self, path: Path) -> Any:
        return pyav().open(f"file:{os.path.abspath(path)}", "w", "mp4", {"movflags": "+faststart"})

    def add(self, image: Image.Image, time: float) -> None:
        stream = self._stream = self._stream or self._new_stream(image)
        if image.size == (stream.width - image.width % 2, stream.height - image.height % 2):
            image = image.crop((0, 0, stream.width, stream.height))
        frame = pyav().VideoFrame.from_image(image)
        frame = frame.reformat(
            stream.width, stream.height, "yuv420p", dst_colorspace=_BT709, dst_color_range=_LIMITED_RANGE
        )
        tick = max(self._tick + 1, round(time * _TICKS))
        if self._tick >= 0:
            self._gap = tick - self._tick
        self._tick = tick
        frame.pts, frame.time_base = tick, Fraction(1, _TICKS)
        self._write(frame)

    def _new_stream(self, image: Image.Image) -> Any:
        stream = self._container.add_stream("libx264", 30, dict(self._encoder_options))
        stream.width, stream.height = (side + side % 2 for side in image.size)  # colour has half the resolution
        stream.pix_fmt, codec = "yuv420p", stream.codec_context
        stream.time_base = codec.time_base = Fraction(1, _TICKS)
        codec.sample_aspect_ratio = self._pixel_aspect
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


class Recorder(VideoWriter):
    """Writes a fragmented file, which at any moment plays up to its last half second."""

    # Or the encoder would hold back a dozen frames, which on a slow model are as many seconds.
    _encoder_options = VideoWriter._encoder_options | {"tune": "zerolatency"}

    def _open(self, path: Path) -> Any:
        self._file = _WholeFragments(path)
        options = {
            "movflags": "+empty_moov+default_base_moof",
            "frag_duration": str(_FRAGMENT_MICROSECONDS),
            "flush_packets": "1",
        }
        return pyav().open(self._file, "w", "mp4", options)

    def add(self, image: Image.Image, time: float) -> None:
        super().add(image, time)
        self._file.commit()

    def close(self) -> None:
        with contextlib.closing(self._file):
            super().close()
            self._file.commit()


class _WholeFragments:
    """Collects what FFmpeg writes, and adds it to a file whole or not at all."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._pending = bytearray()
        self._has_failed = False

    def write(self, data: bytes) -> None:
        self._pending += data

    def commit(self) -> None:
        if self._has_failed or not self._pending:
            return
        whole = self._file.tell()
        try:
            while self._pending:
                del self._pending[: self._file.write(self._pending)]
            os.fsync(self._file.fileno())
        except OSError:
            self._has_failed = True
            self._file.truncate(whole)
            raise

    def close(self) -> None:
        self._file.close()


def comment_in(path: Path) -> str | None:
    """Return the comment that a video file was written with."""
    av = pyav()
    with (
        contextlib.suppress(av.FFmpegError, OSError, ValueError),
        av.open(f"file:{os.path.abspath(path)}", format="mp4") as file,
    ):
        return file.metadata.get("comment")
    return None
