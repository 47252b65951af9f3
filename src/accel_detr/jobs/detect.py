"""Runs a detector over many images, into a file that a later run can complete."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_detr.data.sources import find_images, identity
from accel_detr.detection.detector import Detector
from accel_detr.detection.streams import map_in_threads
from accel_detr.errors import InputError
from accel_detr.jobs.exports import EXPORTS
from accel_detr.jobs.files import replacing
from accel_detr.jobs.journal import Journal
from accel_detr.jobs.pictures import PictureFolder
from accel_detr.jobs.progress import progress_bar
from accel_detr.jobs.ranks import Ranks

_JOURNAL_SUFFIXES = (".jsonl", ".ndjson")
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

    def run(self, on_record: Callable[[dict[str, Any]], None] | None = None) -> Summary | None:
        """Under torchrun, only the first process writes results, calls `on_record` and gets the summary."""
        ranks, summary = Ranks(), Summary()
        journal = self._journal()
        with journal or nullcontext():
            todo, pictures = ranks.from_first(lambda: self._plan(journal, summary))
            detector = self.load_detector() if todo else None
            if journal and ranks.is_first:
                journal.begin()

            def lines(names: Sequence[str]) -> Iterator[str]:
                results = detector(iter(names), errors="record") if detector else []
                if detector and pictures:
                    results = map_in_threads(pictures.save, results, detector.workers, ahead=detector.workers)
                return (result.to_json() for result in results)

            with progress_bar(summary.images + len(todo), self.progress and ranks.is_first, summary.images) as bar:
                for line in ranks.share(todo, lines):
                    if journal:
                        journal.append(line)
                    summary.add(record := json.loads(line))
                    if on_record:
                        with bar.external_write_mode():
                            on_record(record)
                    bar.update()
            if journal and self.output and ranks.is_first:
                journal.finish()
                export = EXPORTS.get(self.output.suffix.lower())
                # One that is newer than the journal is complete, and may have been edited since.
                if export and (
                    todo or not self.output.exists() or self.output.stat().st_mtime_ns < journal.path.stat().st_mtime_ns
                ):
                    with replacing(self.output) as scratch:
                        export(journal.records, scratch)
        return summary if ranks.is_first else None

    def _journal(self) -> Journal | None:
        if self.output is None:
            if self.resume:
                raise InputError("--resume needs the --output of the run to complete.")
            return None
        suffix = self.output.suffix.lower()
        if suffix not in (*_JOURNAL_SUFFIXES, *EXPORTS):
            raise InputError(
                f"Cannot tell a format from --output {self.output}. End it in .jsonl, .csv or .json (COCO)."
            )
        path = self.output if suffix in _JOURNAL_SUFFIXES else self.output.with_name(self.output.name + ".jsonl")
        # Lines name their images as they were given, so a relative name means something in one folder only.
        relative = any(identity(source) != source.rstrip("/") for source in map(os.path.expanduser, self.sources))
        return Journal(path, self.settings | {"working folder": os.getcwd() if relative else None})

    def _plan(self, journal: Journal | None, summary: Summary) -> tuple[list[str], PictureFolder | None]:
        """The images that are left to do. Changes no existing file."""
        images = find_images(self.sources)
        pictures = PictureFolder(self.pictures, images) if self.pictures else None
        outputs = [self.output, journal.path] if journal and self.output else []
        if journal:
            journal.lock()
        resuming = bool(self.resume and journal and journal.path.exists())
        outputs += map(pictures.path_for, images) if pictures else []
        existing = list(filter(Path.exists, outputs))
        self._protect(existing, [*self.sources, *images], may_replace=self.overwrite or resuming)
        if not (journal and resuming):
            return images, pictures

        journal.check_settings()
        done, wanted = set(), set(map(identity, images))
        for record in journal.records():
            done.add(key := identity(record["image"]))
            if key in wanted:
                summary.add(record)
        if others := len(done - wanted):
            warnings.warn(
                f"{journal.path} also has {others} images that are not among the sources. They stay.", stacklevel=1
            )
        summary.resumed = summary.images
        return [name for name in images if identity(name) not in done], pictures

    def _protect(self, existing: list[Path], inputs: list[str], may_replace: bool) -> None:
        if not existing:
            return
        by_inode = {_inode(path): path for path in existing}
        if clash := next((by_inode[key] for name in inputs if (key := _inode(name)) in by_inode), None):
            raise InputError(f"{clash} is one of the inputs. Choose another output.")
        if folder := next(filter(Path.is_dir, existing), None):
            raise InputError(f"{folder} is a folder. Name a file.")
        if not may_replace:
            raise InputError(f"{existing[0]} exists. Pass --resume to complete its run, or --overwrite to replace it.")


def _inode(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
