"""The latest frames of a camera or a stream.

A thread reads all that arrive, so that none waits in a buffer. The limits on time are kept by the caller's thread,
which no server can hold up.
"""

import math
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from accel_detr.errors import InputError
from accel_detr.media.images import DEFAULT_DECODING, Decoding
from accel_detr.media.source import Source
from accel_detr.media.video.decoding import Frame, FrameConverter, pixel_aspect_of
from accel_detr.media.video.opening import TIMEOUT_SECONDS, cause_of, open_video, pyav

#: How long the first frame of a connection may take. A stream starts at its next key frame.
FIRST_FRAME_SECONDS = 30.0
#: For how long a source that has worked is tried again.
RECONNECT_SECONDS = 60.0
_LONGEST_PAUSE = 5.0
_CAMERA_POLL = 0.005
_NO_FRAMES = "it sends no pictures"


class _Arrival(NamedTuple):
    number: int
    clock: float
    frame: Any
    pixel_aspect: float


def read_live(
    source: Source, stride: int = 1, duration: float | None = None, decoding: Decoding = DEFAULT_DECODING
) -> Generator[Frame, None, None]:
    """Yield the newest frame, at least `stride` after the one before, until `duration` seconds after the first.

    A frame's time is that of its arrival.
    """
    duration = duration or math.inf
    convert = FrameConverter(source.name, decoding)
    receiver = _Receiver(source, decoding.max_pixels)
    threading.Thread(target=receiver.run, daemon=True).start()
    try:
        patience = min(FIRST_FRAME_SECONDS, max(duration, TIMEOUT_SECONDS))
        arrival = receiver.wait_for(0, time.monotonic() + patience)
        if arrival is None:
            raise receiver.error or InputError(f"No frame came from {source.name}. Check that it is a video stream.")
        start, last = arrival.clock, -stride
        while arrival is not None and arrival.clock < start + duration:
            while receiver.breaks:
                cause = receiver.breaks.pop(0)
                warnings.warn(f"{source.name} broke off ({cause}), and is connected again.", stacklevel=2)
            frame = convert(arrival.frame, arrival.number, arrival.clock - start, arrival.pixel_aspect)
            yield frame._replace(dropped=(arrival.number - last) // stride - 1)
            last = arrival.number
            arrival = receiver.wait_for(last + stride, start + duration)
        if receiver.error:
            raise receiver.error
        if arrival is None and not receiver.has_ended:
            _report_silence(source.name, receiver, has_time_left=time.monotonic() < start + duration)
    finally:
        receiver.is_stopped.set()


def _report_silence(name: str, receiver: "_Receiver", has_time_left: bool) -> None:
    cause = receiver.broken_by or _NO_FRAMES
    if has_time_left:
        raise InputError(f"{name} broke off ({cause}), and did not come back within {RECONNECT_SECONDS:g} s.")
    silence = receiver.silence()
    if receiver.broken_by or silence > 2:
        warnings.warn(f"{name} gave no frame in its last {silence:.1f} s ({cause}).", stacklevel=3)


class _Receiver:
    """Keeps the newest frame of a source, and connects again until it is stopped."""

    def __init__(self, source: Source, max_pixels: int) -> None:
        self._source, self._max_pixels = source, max_pixels
        self._changed = threading.Condition()
        self._latest: _Arrival | None = None
        self.is_stopped = threading.Event()
        self.has_ended = False
        self.error: BaseException | None = None
        #: Why the connection is broken now, and why it was each time that it has been mended.
        self.broken_by: str | None = None
        self.breaks: list[str] = []

    def silence(self) -> float:
        """Return the seconds since the last frame."""
        return time.monotonic() - self._latest.clock if self._latest else 0.0

    def wait_for(self, number: int, deadline: float) -> _Arrival | None:
        """Return the newest frame once it has this number. None at the deadline, the end, or after a long silence."""
        with self._changed:
            while self._latest is None or self._latest.number < number:
                time_left = min(deadline - time.monotonic(), RECONNECT_SECONDS - self.silence())
                if self.has_ended or time_left <= 0:
                    return None
                self._changed.wait(time_left)
            return self._latest

    def run(self) -> None:
        try:
            self._keep_receiving()
        except BaseException as error:
            self.error = error
        with self._changed:
            self.has_ended = True
            self._changed.notify_all()

    def _keep_receiving(self) -> None:
        while not self.is_stopped.is_set():
            try:
                cause = self._receive()
            except InputError:
                if self._latest is None:  # it has never worked, so its address is wrong
                    raise
            else:
                if cause is None or self._latest is None:
                    return
                self.broken_by = self.broken_by or cause
            self.is_stopped.wait(min(max(0.1, self.silence() / 2), _LONGEST_PAUSE))

    def _receive(self) -> str | None:
        """Read one connection, and return why it broke. None if there is nothing more to come."""
        av = pyav()
        container, stream = open_video(self._source, self._max_pixels)
        last_frame_at, origin = time.monotonic(), None
        with container:
            try:
                for packet in self._packets(container):
                    for frame in _decoded(packet, stream):
                        if container.format.name == "hls" and frame.time is not None:  # it comes seconds at a time
                            origin = time.monotonic() - frame.time if origin is None else origin
                            self.is_stopped.wait(min(1, origin + frame.time - time.monotonic()))
                        self._publish(frame, pixel_aspect_of(stream))
                        last_frame_at = time.monotonic()
                    if self.is_stopped.is_set():
                        return None
                    if time.monotonic() - last_frame_at > FIRST_FRAME_SECONDS:
                        return _NO_FRAMES
            except (av.FFmpegError, OSError) as error:
                return cause_of(error)
            return None if (container.duration or 0) > 0 else "the stream ended"

    def _packets(self, container: Any) -> Iterator[Any]:
        while not self.is_stopped.is_set():
            try:
                yield from container.demux()
                return
            except BlockingIOError:  # a Mac's camera has no frame yet
                self.is_stopped.wait(_CAMERA_POLL)

    def _publish(self, frame: Any, pixel_aspect: float) -> None:
        with self._changed:
            if self.broken_by:
                self.breaks.append(self.broken_by)
                self.broken_by = None
            number = self._latest.number + 1 if self._latest else 0
            self._latest = _Arrival(number, time.monotonic(), frame, pixel_aspect)
            self._changed.notify_all()


def _decoded(packet: Any, stream: Any) -> list[Any]:
    if packet.stream.index != stream.index:
        return []
    try:
        return packet.decode()
    except pyav().InvalidDataError:  # until the first key frame, and after lost packets
        return []
