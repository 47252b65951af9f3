"""Gives a video file's frames again on demand, so that results need not hold them."""

import os
import threading
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from accel_detr.errors import InputError
from accel_detr.media.images import DEFAULT_DECODING, Decoding
from accel_detr.media.source import Source
from accel_detr.media.video.decoding import Frame
from accel_detr.media.video.files import read_frames


class FrameStore:
    """Holds one frame of a video file, and decodes any other again. Asked in order, it reads the file once."""

    def __init__(self, source: Source, stride: int = 1, decoding: Decoding = DEFAULT_DECODING) -> None:
        self._source, self._stride, self._decoding = source, stride, decoding
        self._name = source.name
        if source.is_file:  # the working folder may change
            self._source = Source(os.path.abspath(os.path.expanduser(source.name)), source.kind)
        #: What identifies the file's contents, from its first closing on. Until then, the file may still be growing.
        self._version: tuple[int, int] | None = None
        self._lock = threading.Lock()
        self._held: Frame | None = None
        self._reader: Generator[Frame, None, None] | None = None
        self._reader_at = -1

    def hold(self, frame: Frame) -> None:
        """Keep a frame that is at hand anyway, in place of the last one."""
        self._held = frame

    def frame(self, number: int) -> Frame:
        with self._lock:
            frame = self._held
            if frame is None or frame.number != number:
                frame = self._held = self._read(number)
            return frame

    def _read(self, number: int) -> Frame:
        if self._source.refusal:
            raise InputError(self._source.refusal)
        if self._reader is None or number <= self._reader_at:
            self._stop_reading()
            if self._version and _version_of(self._source) != self._version:
                raise InputError(f"{self._name} has changed since its boxes were found. Run the detector on it again.")
            self._reader = read_frames(self._source, self._stride, number, None, self._decoding)
        try:
            frame = next((frame for frame in self._reader if frame.number >= number), None)
            if frame is None or frame.number != number:
                raise InputError(f"{self._name} no longer has frame {number}. Run the detector on it again.")
        except BaseException:
            self._stop_reading()
            raise
        self._reader_at = number
        return frame

    def close(self) -> None:
        """Let go of the file. It is opened again if a frame is asked for."""
        self._version = self._version or _version_of(self._source)
        self._stop_reading()

    def _stop_reading(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the frame, the open file, and a URL with its secrets."""
        source = self._source
        if not source.is_file:
            fix = "Pass keep_images=True to keep frames in results"
            source = Source(source.name, refusal=f"A copy of a result cannot read {source.name} again. {fix}.")
        version = self._version or _version_of(source)
        return vars(self) | {"_source": source, "_version": version, "_lock": None, "_held": None, "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


@dataclass(frozen=True)
class StoredFrame:
    """A reference to a frame in a `FrameStore`, which a result holds in place of the picture."""

    store: FrameStore
    number: int

    def picture(self) -> Image.Image:
        return self.store.frame(self.number).image


def _version_of(source: Source) -> tuple[int, int] | None:
    if not (source.is_file and os.path.isfile(source.name)):
        return None
    status = os.stat(source.name)
    return status.st_size, status.st_mtime_ns
