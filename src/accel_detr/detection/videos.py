"""A detector's results for the frames of one video."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from accel_detr.common.limits import check_whole_numbers
from accel_detr.data.video.decoding import Frame
from accel_detr.data.video.files import read_frames
from accel_detr.data.video.live import read_live
from accel_detr.data.video.names import is_live
from accel_detr.detection.results import Detections
from accel_detr.detection.tracking import LOWEST_SCORE, Tracker
from accel_detr.errors import InputError


@dataclass(frozen=True)
class VideoOptions:
    stride: int = 1
    track: bool = False
    #: Seconds after which each video is left.
    duration: float | None = None

    def __post_init__(self) -> None:
        check_whole_numbers(stride=self.stride)
        if self.duration is not None and not self.duration > 0:
            raise InputError(f"duration must be a positive number of seconds, not {self.duration!r} (--duration).")


class Position(NamedTuple):
    """The last frame that an earlier run did, and its highest track id."""

    frame: int = -1
    time: float = 0.0
    track_id: int = 0


def follow(
    name: str,
    detect: Callable[[Iterable[Any], float], Iterator[Detections]],
    threshold: float,
    options: VideoOptions,
    after: Position,
) -> Generator[Detections, None, None]:
    """`detect` takes pictures and a threshold. What keeps the video from being read whole is a last result."""
    tracker = Tracker(threshold, options.stride, after.track_id + 1) if options.track else None
    lowest, live = min(threshold, LOWEST_SCORE) if tracker else threshold, is_live(name)
    frames = read_live(name, options.stride) if live else read_frames(name, options.stride, after.frame + 1)
    waiting: deque[Frame] = deque()
    faults: list[Detections] = []

    def pictures() -> Iterator[Any]:
        try:
            for frame in frames:
                if options.duration is not None and frame.time >= options.duration:
                    return
                if live:  # numbers and times go on from where the last run stopped
                    frame = frame._replace(
                        number=frame.number + after.frame + 1, time=round(frame.time + after.time, 6)
                    )
                waiting.append(frame)
                yield frame.image
        except InputError as error:
            faults.append(Detections(name, error=str(error)))

    with contextlib.closing(frames):
        # A live frame that waited for a batch would be old by its turn.
        for batch in ([picture] for picture in pictures()) if live else [pictures()]:
            for result in detect(batch, lowest):
                frame = waiting.popleft()
                source = result.source and frame.image
                result = replace(
                    result, image=name, frame=frame.number, time=frame.time, dropped=frame.dropped, source=source
                )
                yield tracker(result) if tracker else result
    yield from faults
