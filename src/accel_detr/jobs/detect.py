"""Runs a detector over many images, into a file that a later run can complete."""

import json
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

from accel_detr.data.download import is_url
from accel_detr.data.sources import find_images, identity
from accel_detr.detection.detector import Detector
from accel_detr.detection.streams import map_in_threads
from accel_detr.errors import InputError
from accel_detr.jobs.outputs import Outputs
from accel_detr.jobs.pictures import PictureFolder
from accel_detr.jobs.progress import progress_bar
from accel_detr.jobs.ranks import Ranks
from accel_detr.jobs.stamps import Stamp, stamp_of

_ERRORS_KEPT = 5


@dataclass
class Summary:
    images: int = 0
    detections: int = 0
    failures: int = 0
    #: How many of the images an earlier run had done.
    resumed: int = 0
    first_errors: list[str] = field(default_factory=list)

    def add(self, record: dict[str, Any]) -> None:
        self.images += 1
        self.detections += len(record.get("detections", ()))
        if "error" in record:
            self.failures += 1
            self.first_errors = [*self.first_errors, record["error"]][:_ERRORS_KEPT]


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

    def run(self, on_record: Callable[[dict[str, Any]], None] | None = None) -> Summary | None:
        """Under torchrun, only the first process writes results, calls `on_record` and gets the summary."""
        ranks, summary = Ranks(), Summary()
        # Lines name their images as they were given, so a relative name means something in one folder only.
        relative = any(identity(source) != source.rstrip("/") for source in map(os.path.expanduser, self.sources))
        settings = self.settings | {"working folder": os.getcwd() if relative else None}
        with Outputs(self.output, self.pictures, settings, self.resume, self.overwrite) as outputs:
            todo, pictures = ranks.from_first(lambda: self._plan(outputs, summary))
            detector = self.load_detector() if todo else None
            if detector and outputs.is_from_first_release and _was_prepared_otherwise(detector):
                warnings.warn(
                    f"An earlier release began {self.output}, and did not follow this model's processor. Its boxes "
                    "differ from those that are added now. To have only right ones, start again with --overwrite.",
                    stacklevel=1,
                )
            ranks.from_first(outputs.start)
            results = ranks.share(todo, lambda names: self._results(detector, names, pictures) if detector else [])
            with progress_bar(summary.images + len(todo), self.progress and ranks.is_first, summary.images) as bar:
                for line, stamp in results:
                    outputs.add(record := json.loads(line), line, stamp)
                    summary.add(record)
                    if on_record:
                        with bar.external_write_mode():
                            on_record(record)
                    bar.update()
            if ranks.is_first:
                outputs.finish()
        return summary if ranks.is_first else None

    def _plan(self, outputs: Outputs, summary: Summary) -> tuple[list[str], PictureFolder | None]:
        images = find_images(self.sources)
        is_void = images and not any(is_url(name) or os.path.lexists(name) for name in images)
        may_be_done = self.resume and self.output and os.path.exists(self.output)
        inputs = [*self.sources, *map(str, self.inputs)]
        todo = images if is_void and not may_be_done else outputs.plan(images, inputs, summary.add)
        if is_void and todo:
            others = f", nor do the {len(todo) - 1} other sources" * (len(todo) > 1)
            raise InputError(f"{todo[0]} does not exist{others}. Check the path.")
        summary.resumed = summary.images
        return todo, outputs.pictures

    def _results(
        self, detector: Detector, names: Sequence[str], pictures: PictureFolder | None
    ) -> Iterator[tuple[str, Stamp | None]]:
        """Each image is stamped before it is read, so that a change in between shows."""
        stamps: deque[Stamp | None] = deque()

        def stamped() -> Iterator[str]:
            found = map_in_threads(stamp_of, names, detector.workers, detector.workers) if self.output else repeat(None)
            for name, stamp in zip(names, found, strict=False):
                stamps.append(stamp)
                yield name

        results = detector(stamped(), errors="record")
        if pictures:
            results = map_in_threads(pictures.save, results, detector.workers, ahead=detector.workers)
        return ((result.to_json(), stamps.popleft()) for result in results)


def _was_prepared_otherwise(detector: Detector) -> bool:
    settings = detector.preprocessing
    return bool(settings.sizing.frame) or not settings.antialias or detector.model.config.model_type == "lw_detr"
