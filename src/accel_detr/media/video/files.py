"""The frames of a video file, on a disk or at a URL."""

import contextlib
import heapq
import itertools
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from accel_detr.errors import InputError
from accel_detr.media.images import DEFAULT_DECODING, Decoding
from accel_detr.media.source import Source
from accel_detr.media.video.decoding import Frame, FrameConverter, pixel_aspect_of
from accel_detr.media.video.opening import cause_of, open_video, pyav

#: For how long a server may send data that gives no frame.
BARREN_SECONDS = 30.0
_USUAL_RATE = 25
_CLOSING_SECONDS = 1.0
#: An MPEG stream's clock wraps after 26 hours, so FFmpeg takes a long step back for a leap forward of about that much.
_LONGEST_GAP = 13 * 3600.0
#: FFmpeg marks a packet as damaged up to this many places before two transport streams meet.
_JOIN_REACH = 2


def read_frames(
    source: Source,
    stride: int = 1,
    first: int = 0,
    duration: float | None = None,
    decoding: Decoding = DEFAULT_DECODING,
) -> Generator[Frame, None, None]:
    """Yield every `stride`th frame, from the number `first` to the time `duration`.

    They are decoded ahead, on a thread of their own. A damaged file raises after all its good frames.
    """
    coming: queue.Queue[Frame | BaseException | None] = queue.Queue(1)
    is_stopped = threading.Event()

    def decode() -> None:
        ending = None
        try:
            with contextlib.closing(_frames(source, duration or math.inf, decoding.max_pixels)) as frames:
                convert = FrameConverter(source.name, decoding)
                for decoded, number, when, pixel_aspect in frames:
                    if number >= first and number % stride == 0:
                        coming.put(convert(decoded, number, when, pixel_aspect))
                    if is_stopped.is_set():
                        return
        except BaseException as error:
            ending = error
        if not is_stopped.is_set():
            coming.put(ending)

    thread = threading.Thread(target=decode, daemon=True)
    thread.start()
    try:
        while isinstance(item := coming.get(), Frame):
            yield item
        if item is not None:
            raise item
    finally:
        is_stopped.set()
        with contextlib.suppress(queue.Empty):
            coming.get_nowait()  # makes room for the one item that the thread may still put
        if source.is_file and not sys.is_finalizing():  # a server could keep it for seconds
            thread.join(_CLOSING_SECONDS)


def count_frames(source: Source) -> int | None:
    """Return how many frames a file on a disk says that it has."""
    if not source.is_file:
        return None
    try:
        container, stream = open_video(source)
    except InputError:
        return None
    with container:
        return stream.frames or None


def _frames(source: Source, duration: float, max_pixels: int) -> Generator[tuple[Any, int, float, float], None, None]:
    """Yield each good frame as it was decoded, with its number, its time and the shape of its pixels."""
    container, stream = open_video(source, max_pixels)
    with container:
        reader = _Reader(container, stream, math.inf if source.is_file else BARREN_SECONDS)
        clock = _Clock(container, stream)
        first_bad, has_frames = None, False
        for number, (frame, is_good) in enumerate(reader):
            when = clock.advance(None if frame is None else frame.pts)
            if round(when, 6) >= duration:
                if first_bad is None:
                    return
                break
            has_frames = True
            if is_good:
                yield frame, number, when, pixel_aspect_of(stream)
            elif first_bad is None:
                first_bad = when
    fault = reader.fault
    if fault is None and first_bad is not None:
        fault = "its data is damaged"
    if fault is None and not has_frames:
        fault = "it has no frames"
    if fault:
        when = max(0, clock.time if first_bad is None else first_bad)
        raise InputError(
            f"Cannot read all of video {source.name}: at {when:.2f} s, {fault}. Its good frames were used."
        )


class _Clock:
    """Gives frames times that start at 0 and rise, also where recordings were joined."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._time_base = stream.time_base
        self._period = 1 / float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        may_be_joined = container.format.name in ("mpegts", "mpeg")
        self._longest_gap = _LONGEST_GAP + self._period if may_be_joined else math.inf
        self._origin: float | None = None
        self.time = -self._period

    def advance(self, pts: int | None) -> float:
        """Return the next frame's time."""
        if pts is None:
            self.time += self._period
            return self.time
        stated = float(pts * self._time_base)
        if self._origin is None or not 0 < stated - self._origin - self.time <= self._longest_gap:
            self._origin = stated - self.time - self._period
        self.time = stated - self._origin
        return self.time


class _Reader:
    """Gives each frame with whether it is good. One that cannot be decoded is None, and so keeps its number."""

    def __init__(self, container: Any, stream: Any, patience: float) -> None:
        self._container, self._stream, self._patience = container, stream, patience
        self._last_frame_at = time.monotonic()
        self.fault: str | None = None

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        lost: list[int] = []
        # Frames build on those that were decoded before them, back to a key frame. They may be shown earlier.
        is_chain_broken, is_spoilt, doubtful = False, False, set()
        # AVI has no time of showing. FFmpeg's guesses are the right times, but for H.264 in the wrong order.
        guesses_times = self._container.format.name == "avi"
        waiting_times: list[int] = []
        for packet, is_damaged in self._judged_packets():
            frames = None if is_damaged else self._decoded(packet)
            if frames is None:
                if packet is not None:
                    lost.append(packet.pts or packet.dts or 0)
                is_chain_broken = True
                self.fault = self.fault or "its data is damaged or cut off"
                continue
            if packet is not None:
                is_chain_broken = is_chain_broken and not packet.is_keyframe
                if is_chain_broken:
                    doubtful.add(packet.pts)
                    if packet.pts is not None:  # some decoders give no frame for it, and no error
                        lost.append(packet.pts)
                if guesses_times and packet.pts is not None:
                    heapq.heappush(waiting_times, packet.pts)
            for frame in frames:
                is_spoilt = frame.is_corrupt or (is_spoilt and not frame.key_frame)
                is_good = not is_spoilt and (frame.key_frame or frame.pts not in doubtful)
                if frame.pts in lost:
                    lost.remove(frame.pts)
                if waiting_times:
                    frame.pts = heapq.heappop(waiting_times)
                later = [pts for pts in lost if frame.pts is not None and pts >= frame.pts]
                yield from itertools.repeat((None, False), len(lost) - len(later))
                lost = later
                yield frame, is_good
                self._last_frame_at = time.monotonic()

    def _decoded(self, packet: Any) -> list[Any] | None:
        try:
            return self._stream.codec_context.decode(packet)
        except pyav().FFmpegError:
            return None

    def _judged_packets(self) -> Iterator[tuple[Any, bool]]:
        """Yield each packet with whether it is damaged, and last None, which empties the decoder.

        Where two transport streams were joined, the count of packets jumps as if some were lost. A key frame follows
        there, and the decoder is left to judge.
        """
        reach = _JOIN_REACH if self._container.format.name == "mpegts" else 0
        window: deque[Any] = deque()

        def oldest() -> tuple[Any, bool]:
            packet = window.popleft()
            return packet, packet.is_corrupt and not any(later.is_keyframe for later in window)

        for packet in self._packets():
            window.append(packet)
            if len(window) > reach:
                yield oldest()
        while window:
            yield oldest()
        yield None, False

    def _packets(self) -> Iterator[Any]:
        """Yield the packets of the pictures, and note it if they end too early."""
        container, stream, count, end, longest = self._container, self._stream, 0, 0.0, 0.0
        try:
            for packet in container.demux():
                if packet.pts is not None:  # of any stream: the sound may go on for longer
                    reached = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    end, longest = max(end, reached), max(longest, reached - end if count > 1 else 0)
                if packet.stream.index == stream.index and packet.size:
                    count += 1
                    yield packet
                if time.monotonic() - self._last_frame_at > self._patience:
                    self.fault = f"its server sent no frame for {self._patience:g} s"
                    return
        except (pyav().FFmpegError, IndexError) as error:
            self.fault = self.fault or f"reading failed ({cause_of(error)})"
        stated = (container.duration or 0) / pyav().time_base
        if end and end < stated - max(0.1, longest) and not 0 < stream.frames <= count:
            self.fault = self.fault or f"it ends, but should last {stated:.2f} s"
