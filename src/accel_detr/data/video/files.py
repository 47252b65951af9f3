"""The frames of a video file."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from accel_detr.data.video.decoding import Frame, cause_of, open_video, picture_of, pyav
from accel_detr.errors import InputError

_USUAL_RATE = 25


def read_frames(name: str, stride: int = 1, first: int = 0) -> Generator[Frame, None, None]:
    """Decoded one ahead, on a thread of their own. A damaged file raises after all its good frames."""
    with contextlib.closing(_frames(name, stride, first)) as frames, ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, frames, None)
        while (frame := coming.result()) is not None:
            coming = thread.submit(next, frames, None)
            yield frame


def count_frames(name: str) -> int | None:
    """As the file states it, if it does."""
    try:
        container, stream = open_video(name)
    except InputError:
        return None
    with container:
        return stream.frames or None


def _frames(name: str, stride: int, first: int) -> Generator[Frame, None, None]:
    container, stream = open_video(name)
    with container:
        reader, period = _Reader(container, stream), 1 / float(stream.average_rate or _USUAL_RATE)
        origin, time = None, -period
        for number, (frame, is_good) in enumerate(reader):
            stated = None if frame is None or frame.pts is None else float(frame.pts * stream.time_base)
            if stated is not None and (origin is None or stated - origin <= time):  # as where recordings were joined
                origin = stated - time - period
            time = time + period if stated is None or origin is None else stated - origin
            if is_good and number >= first and number % stride == 0:
                yield Frame(number, round(time, 6) + 0.0, picture_of(frame))
            elif not is_good:
                reader.fault = reader.fault or "its data is damaged"
                reader.first_bad = time if reader.first_bad is None else reader.first_bad
        if fault := reader.fault or (time < 0 and "it has no frames"):
            when = max(0, time if reader.first_bad is None else reader.first_bad)
            raise InputError(f"Cannot read all of video {name}: at {when:.2f} s, {fault}. Its good frames were used.")


class _Reader:
    """Gives each frame with whether it is good. One that cannot be decoded is None, and so keeps its number."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream = container, stream
        self.fault: str | None = None
        self.first_bad: float | None = None

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        lost: list[int] = []
        # Frames build on those that were decoded before them, back to a key frame. They may be shown earlier.
        is_chain_broken, is_spoilt, doubtful = False, False, set()
        # AVI has no time of showing, and FFmpeg's guess is in the order of decoding.
        turns: deque[int] | None = deque() if self._container.format.name == "avi" else None
        for packet in self._packets():
            try:
                if packet is not None and packet.is_corrupt:
                    raise InputError
                frames = self._stream.codec_context.decode(packet)
            except (pyav().FFmpegError, InputError):
                lost += [] if packet is None else [packet.pts or packet.dts or 0]
                is_chain_broken, self.fault = True, self.fault or "its data is damaged or cut off"
                continue
            if packet is not None and (is_chain_broken := is_chain_broken and not packet.is_keyframe):
                doubtful.add(packet.pts)
            if packet is not None and turns is not None:
                turns.append(packet.pts)
            for frame in frames:
                is_spoilt = frame.is_corrupt or (is_spoilt and not frame.key_frame)
                is_good = not is_spoilt and (frame.key_frame or frame.pts not in doubtful)
                frame.pts = turns.popleft() if turns else frame.pts
                earlier = [pts for pts in lost if frame.pts is None or pts < frame.pts]
                lost = [pts for pts in lost if pts not in earlier]
                yield from [(None, False)] * len(earlier)
                yield frame, is_good

    def _packets(self) -> Iterator[Any]:
        """Of the pictures, and last None, which empties the decoder."""
        container, stream, count, end, longest = self._container, self._stream, 0, 0.0, 0.0
        try:
            for packet in container.demux():
                if packet.pts is not None:  # of any stream: the sound may go on for longer
                    reached = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    end, longest = max(end, reached), max(longest, reached - end if count > 1 else 0)
                if packet.stream.index == stream.index and packet.size:
                    count += 1
                    yield packet
        except (pyav().FFmpegError, IndexError) as error:
            self.fault = self.fault or f"reading failed ({cause_of(error)})"
        stated = (container.duration or 0) / pyav().time_base
        if end and end < stated - max(0.1, longest) and not 0 < stream.frames <= count:
            self.fault = self.fault or f"it ends, but should last {stated:.2f} s"
        yield None
