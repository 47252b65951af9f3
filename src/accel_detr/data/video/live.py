"""The latest frames of a camera or a stream. A thread reads all that arrive, so that none waits in a buffer."""

import threading
import time
import warnings
from collections.abc import Generator
from typing import Any

from accel_detr.data.video.decoding import Frame, cause_of, open_video, picture_of, pyav
from accel_detr.errors import InputError

#: For how long a source that has worked is tried again.
RECONNECT_SECONDS = 60.0
_LONGEST_PAUSE = 5.0


def read_live(name: str, stride: int = 1) -> Generator[Frame, None, None]:
    """Each at least `stride` frames after the one before. Its time is that of its arrival."""
    receiver, last, start = _Receiver(name), -stride, None
    threading.Thread(target=receiver.run, daemon=True).start()
    try:
        while (latest := receiver.wait_for(last + stride)) is not None:
            number, arrival, frame = latest
            start = arrival if start is None else start
            while receiver.breaks:
                warnings.warn(f"{name} broke off ({receiver.breaks.pop(0)}), and is connected again.", stacklevel=2)
            yield Frame(number, round(arrival - start, 6), picture_of(frame), (number - last) // stride - 1)
            last = number
        if receiver.error:
            raise receiver.error
    finally:
        receiver.is_stopped.set()


class _Receiver:
    def __init__(self, name: str) -> None:
        self._name, self._changed = name, threading.Condition()
        self._latest: tuple[int, float, Any] = -1, 0.0, None
        self._has_ended = False
        self.is_stopped = threading.Event()
        self.error: BaseException | None = None
        self.breaks: list[str] = []

    def wait_for(self, number: int) -> tuple[int, float, Any] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._latest[0] >= number or self._has_ended)
            return self._latest if self._latest[0] >= number else None

    def run(self) -> None:
        try:
            self._keep_receiving()
        except BaseException as error:
            self.error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _keep_receiving(self) -> None:
        broken_by = None
        while not self.is_stopped.is_set():
            before = self._latest[0]
            try:
                if (cause := self._receive(broken_by)) is None:
                    return
                broken_by = cause if self._latest[0] > before else broken_by
            except InputError:
                if before < 0:  # it has never worked, so its address is wrong
                    raise
            if self._latest[0] < 0:
                raise InputError(f"No frame came from {self._name}. Check that it is a video stream.")
            if (silence := time.monotonic() - self._latest[1]) > RECONNECT_SECONDS:
                raise InputError(
                    f"{self._name} broke off ({broken_by}), and did not come back within {RECONNECT_SECONDS:g} s."
                )
            self.is_stopped.wait(min(max(0.1, silence / 2), _LONGEST_PAUSE))

    def _receive(self, broken_by: str | None) -> str | None:
        """Returns why the connection broke. None if there is nothing more to come."""
        av, (container, stream), origin = pyav(), open_video(self._name), None
        with container:
            try:
                for packet in container.demux(stream):
                    try:
                        frames = packet.decode()
                    except av.InvalidDataError:  # until the first key frame, and after lost packets
                        frames = []
                    for frame in frames:
                        if container.format.name == "hls" and frame.time is not None:  # it comes seconds at a time
                            origin = time.monotonic() - frame.time if origin is None else origin
                            self.is_stopped.wait(min(1, origin + frame.time - time.monotonic()))
                        with self._changed:
                            self.breaks += [broken_by] if broken_by else []
                            self._latest, broken_by = (self._latest[0] + 1, time.monotonic(), frame), None
                            self._changed.notify_all()
                    if self.is_stopped.is_set():
                        return None
            except (av.FFmpegError, OSError) as error:
                return cause_of(error)
            return None if (container.duration or 0) > 0 else "the stream ended"
