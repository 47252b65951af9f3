"""Runs a detector over many images and videos, into a file that a later run can complete."""

import contextlib
import json
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, repeat
from pathlib import Path
from typing import Any, NamedTuple

from accel_detr.data.addresses import has_scheme
from accel_detr.data.sources import find_images, identity, is_video
from accel_detr.data.video.decoding import pyav
from accel_detr.data.video.files import count_frames
from accel_detr.data.video.names import is_live
from accel_detr.detection.detector import Detector
from accel_detr.detection.results import Detections
from accel_detr.detection.streams import map_in_threads
from accel_detr.detection.tracking import byte_track
from accel_detr.detection.videos import Position, VideoOptions
from accel_detr.errors import InputError
from accel_detr.jobs.crops import CropFolder
from accel_detr.jobs.films import Films, with_frames
from accel_detr.jobs.outputs import Outputs, check_replaceable
from accel_detr.jobs.pictures import PictureFolder
from accel_detr.jobs.prelabelling import DatasetWriter
from accel_detr.jobs.progress import progress_bar
from accel_detr.jobs.ranks import Ranks
from accel_detr.jobs.stamps import Stamp, stamp_of
from accel_detr.jobs.summary import Summary


class _Plan(NamedTuple):
    todo: list[str]
    #: Each saves files for one result, and passes it on.
    savers: Sequence[Callable[[Detections], Detections]]
    films: Films | None
    #: Records have a URL without its credentials.
    urls: dict[str, str]


@dataclass
class DetectJob:
    sources: Sequence[str]
    #: Called only once the inputs and the output are known to be in order.
    load_detector: Callable[[], Detector]
    #: Whatever changes the results. A resumed run must have the same.
    settings: dict[str, Any]
    output: Path | None = None
    pictures: Path | None = None
    resume: bool = False
    overwrite: bool = False
    progress: bool = True
    #: Further files that the run reads, such as the model's. No output may be one of them.
    inputs: Sequence[Path] = ()
    #: Whether folders' videos are taken too, and whether URLs are streams.
    videos: bool = False
    live: bool = False
    video_options: VideoOptions = field(default_factory=VideoOptions)
    films: Path | None = None
    crops: Path | None = None
    crop_margin: int = 0
    dataset: DatasetWriter | None = None

    def run(self, on_record: Callable[[dict[str, Any]], None] | None = None) -> Summary | None:
        """Under torchrun, only the first process writes results, calls `on_record` and gets the summary."""
        ranks, summary = Ranks(), Summary()
        # Lines name their images as they were given, so a relative name means something in one folder only.
        relative = any(identity(source) != source.rstrip("/") for source in map(os.path.expanduser, self.sources))
        settings = self.settings | {"working folder": os.getcwd() if relative else None}
        with Outputs(self.output, self.pictures, settings, self.resume, self.overwrite) as outputs:
            plan = ranks.from_first(lambda: self._plan(outputs, summary))
            detector = self.load_detector() if plan.todo else None
            if detector and outputs.is_from_first_release and _was_prepared_otherwise(detector):
                warnings.warn(
                    f"An earlier release began {self.output}, and did not follow this model's processor. Its boxes "
                    "differ from those that are added now. To have only right ones, start again with --overwrite.",
                    stacklevel=1,
                )
            ranks.from_first(outputs.start)
            photos = sum(not is_video(name) for name in plan.todo)
            is_shown = self.progress and ranks.is_first and bool(photos or not (plan.todo or summary.frames))
            unsaved: list[dict[str, Any]] = []

            def add(line: str, stamp: Stamp | None, bar: Any) -> None:
                outputs.add(record := json.loads(line), line, stamp)
                summary.add(record)
                unsaved.extend([record] if self.dataset and not self.output else [])
                if on_record:
                    with bar.external_write_mode():
                        on_record(record)
                bar.update()

            with (
                progress_bar(summary.images + photos, is_shown, summary.images) as bar,
                detector.for_one_image() if detector and photos == len(plan.todo) == 1 else contextlib.nullcontext(),
            ):
                for are_videos, group in groupby(plan.todo, is_video):
                    assert detector is not None
                    if not are_videos:
                        for line, stamp in ranks.share(list(group), partial(self._results, detector, plan)):
                            add(line, stamp, bar)
                    for name in group if are_videos and ranks.is_first else []:  # tracks need the frames in order
                        self._do_video(detector, plan, name, outputs, add)
            if ranks.is_first:
                outputs.finish()
                if self.dataset:
                    self.dataset.write(outputs.records if self.output else lambda: unsaved, plan.urls)
        return summary if ranks.is_first else None

    def _plan(self, outputs: Outputs, summary: Summary) -> _Plan:
        images = self._without_own(find_images(self.sources, self.videos, self.live))
        videos = list(filter(is_video, images))
        self._check_videos(videos)
        if self.dataset:
            self.dataset.check_free(filter(None, [self.output, self.pictures, self.films, self.crops]))
        is_void = images and not any(has_scheme(name) or is_live(name) or os.path.lexists(name) for name in images)
        may_be_done = self.resume and self.output and os.path.exists(self.output)
        inputs = [*self.sources, *map(str, self.inputs)]
        todo = images if is_void and not may_be_done else outputs.plan(images, inputs, summary.add)
        if is_void and todo:
            others = f", nor do the {len(todo) - 1} other sources" * (len(todo) > 1)
            raise InputError(f"{todo[0]} does not exist{others}. Check the path.")
        summary.resumed = summary.images
        savers, films = [outputs.pictures.save] if outputs.pictures else [], None
        root = outputs.remembered("root", PictureFolder(Path(), images).root) if self.crops or self.films else ""
        may_replace = self.overwrite or (self.resume and bool(summary.images or summary.frames))
        if self.crops:
            outputs.keep_to("--save-crops", self.crops)
            savers.append((crops := CropFolder(self.crops, root, self.crop_margin)).save)
            if not may_replace:
                crops.check_free()
        if self.films:
            outputs.keep_to("--save-video", self.films)
            films = Films(self.films, videos, root)
            check_replaceable(list(map(films.path_for, videos)), [*inputs, *images])
            fresh = (name for name in todo if is_video(name) and identity(name) not in outputs.positions)
            if not self.overwrite and (path := next(filter(Path.exists, map(films.path_for, fresh)), None)):
                raise InputError(f"{path} exists, and is not from this run. Move it away, or pass --overwrite.")
        return _Plan(todo, savers, films, {name: name for name in images if has_scheme(name)})

    def _without_own(self, images: list[str]) -> list[str]:
        """What a run saves inside a source folder is no source for the run that completes it."""
        named = set(map(identity, map(os.path.expanduser, self.sources)))
        film = self.films if self.films and self.films.suffix.lower() == ".mp4" and self.resume else None
        own = [os.path.abspath(path) for path in (self.crops, film) if path]
        own = [path for path in own if not any(Path(source).is_relative_to(path) for source in named)]
        if not (self.resume or self.overwrite):  # nothing of ours is there yet
            return images
        return [name for name in images if not any(Path(identity(name)).is_relative_to(path) for path in own)]

    def _check_videos(self, videos: list[str]) -> None:
        """Before the model is loaded."""
        if self.video_options.track and not videos:
            raise InputError("--track needs a video among the sources. For those in folders, pass --videos.")
        if videos:
            pyav()
        if self.video_options.track:
            byte_track()
        if len(live := list(filter(is_live, videos))) > 1 and self.video_options.duration is None:
            raise InputError(f"{live[0]} never ends, so {live[1]} would get no turn. Give each a run, or a --duration.")
        if live and self.dataset:
            raise InputError(f"--save-dataset cannot read the frames of {live[0]} again. Record a file first.")

    def _do_video(self, detector: Detector, plan: _Plan, name: str, outputs: Outputs, add: Callable[..., None]) -> None:
        after, stride = outputs.positions.get(identity(name), Position()), self.video_options.stride
        live, goes_on = is_live(name), after.frame >= 0
        stamp, total = (None, None) if live else (stamp_of(name), count_frames(name))
        earlier = with_frames(name, outputs.records(), stride) if goes_on and not live else []
        fault = None
        with (
            progress_bar(total and -(-total // stride), self.progress, after.frame // stride + 1, "frame") as bar,
            plan.films.saving(name, earlier, goes_on) if plan.films else contextlib.nullcontext() as film,
            contextlib.closing(detector.follow(name, self.video_options, after)) as results,
            contextlib.suppress(*[KeyboardInterrupt] * live),  # which is how a stream is ended
        ):
            save = partial(_saved, [*plan.savers, *filter(None, [film])])
            for index, result in enumerate(map(save, results)):
                if result.frame is None:
                    fault = result
                else:
                    add(result.to_json(), None if index else stamp, bar)
        # Either marks the video as done, and so must wait until its file is saved.
        if fault is not None:
            add(fault.to_json(), stamp, bar)
        else:
            outputs.end_video(name, stamp)

    def _results(self, detector: Detector, plan: _Plan, names: Sequence[str]) -> Iterator[tuple[str, Stamp | None]]:
        """Each image is stamped before it is read, so that a change in between shows."""
        stamps: deque[Stamp | None] = deque()

        def stamped() -> Iterator[str]:
            found = map_in_threads(stamp_of, names, detector.workers, detector.workers) if self.output else repeat(None)
            for name, stamp in zip(names, found, strict=False):
                stamps.append(stamp)
                yield name

        results = detector(stamped(), errors="record")
        if plan.savers:
            results = map_in_threads(partial(_saved, plan.savers), results, detector.workers, ahead=detector.workers)
        return ((result.to_json(), stamps.popleft()) for result in results)


def _saved(savers: Sequence[Callable[[Detections], Any]], result: Detections) -> Detections:
    for save in savers:
        result = save(result)
    return result


def _was_prepared_otherwise(detector: Detector) -> bool:
    settings = detector.preprocessing
    return bool(settings.sizing.frame) or not settings.antialias or detector.model.config.model_type == "lw_detr"
