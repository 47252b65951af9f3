"""Saves videos with their boxes."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from accel_detr.data.sources import identity
from accel_detr.data.video.decoding import Frame, pyav
from accel_detr.data.video.encoding import VideoWriter
from accel_detr.data.video.files import read_frames
from accel_detr.data.video.names import ANNOTATED_VIDEO_SUFFIX, VIDEO_EXTENSIONS, is_live
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.jobs.files import replacing, writing
from accel_detr.jobs.pictures import PictureFolder


class Films:
    """`target` is an .mp4 file for one video, or else a folder that mirrors the inputs'."""

    def __init__(self, target: Path, videos: Sequence[str], root: str) -> None:
        self._target, self._mirror = target, PictureFolder(target, [], root)
        if not videos:
            raise InputError("--save-video needs a video among the sources. For those in folders, pass --videos.")
        if target.suffix.lower() in (*VIDEO_EXTENSIONS, ".gif") and (
            target.suffix.lower() != ".mp4" or len(videos) > 1
        ):
            raise InputError(f"--save-video {target} must be an .mp4 file for one video, or a folder for several.")

    def path_for(self, video: str) -> Path:
        is_file = self._target.suffix.lower() == ".mp4"
        return self._target if is_file else Path(f"{self._mirror.stem_for(video)}{ANNOTATED_VIDEO_SUFFIX}")

    @contextlib.contextmanager
    def saving(
        self, video: str, earlier: Iterable[Detections], goes_on: bool
    ) -> Iterator[Callable[[Detections], Detections]]:
        """The file appears once it is whole. A stream that `goes_on` gets a further file."""
        path, origin = self.path_for(video), None
        if goes_on and is_live(video):
            stem, suffix = str(path).removesuffix(".mp4").removesuffix(".boxes"), ANNOTATED_VIDEO_SUFFIX
            names = (Path(f"{stem}.{number}{suffix}") for number in itertools.count(2))
            path = next(itertools.filterfalse(os.path.lexists, itertools.chain([path], names)))
        with contextlib.ExitStack() as stack:
            writer = None

            def add(result: Detections) -> Detections:
                nonlocal writer, origin
                if result.error or result.time is None:
                    return result
                if writer is None:
                    scratch = stack.enter_context(replacing(path))
                    stack.enter_context(writing(path, also=(pyav().FFmpegError,)))
                    writer, origin = stack.enter_context(contextlib.closing(VideoWriter(scratch))), result.time
                writer.add(result.draw(), result.time - (origin or 0))
                return result

            for result in earlier:
                add(result)
            yield add


def with_frames(video: str, records: Iterable[dict[str, Any]], stride: int = 1) -> Iterator[Detections]:
    """The results that a journal has for a video file, each with its picture again."""
    key = identity(video)
    with contextlib.closing(read_frames(video, stride)) as frames:
        for record in records:
            if "frame" in record and identity(record["image"]) == key:
                frame = _frame_numbered(record["frame"], frames, video)
                result = Detections.from_dict(record)
                result.source = frame.image
                yield result


def _frame_numbered(number: int, frames: Iterator[Frame], video: str) -> Frame:
    if (frame := next((frame for frame in frames if frame.number >= number), None)) is None or frame.number != number:
        raise InputError(f"{video} no longer has frame {number}. Start again with --overwrite.")
    return frame
