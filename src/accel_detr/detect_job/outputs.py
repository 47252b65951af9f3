"""The rows that `detect` writes. Earlier ones are replaced only with --overwrite, and once there is a result."""

import contextlib
import glob
import itertools
import json
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from accel_detr.detect_job.csv_and_coco import EXPORTS
from accel_detr.detect_job.journal import Journal
from accel_detr.detect_job.resume import Progress, read_progress
from accel_detr.detect_job.stamps import Stamp
from accel_detr.detect_job.summary import Summary
from accel_detr.detect_job.tracker_log import TrackerLog
from accel_detr.detect_job.upgrade import Renamer
from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.media.source import Source, identity
from accel_detr.media.urls import own_key
from accel_detr.runs.files import beside, checksum, digest, followed, remove_scratch, replacing, writing

_JOURNAL_SUFFIXES = (".jsonl", ".ndjson")


class Outputs(contextlib.ExitStack):
    """A run's journal, the CSV or COCO file that is made from it, and the run's locks. Either file may be absent."""

    def __init__(
        self, output: Path | None, settings: dict[str, Any], given: Sequence[str], resume: bool, overwrite: bool
    ) -> None:
        """Choose the paths of the journal and the export. `given` has the sources as the user named them."""
        super().__init__()
        if output is None and resume:
            raise InputError("--resume needs the --output of the run to complete.")
        suffix = output.suffix.lower() if output else ""
        if output and suffix not in (*_JOURNAL_SUFFIXES, *EXPORTS):
            raise InputError(f"Cannot tell a format from --output {output}. End it in .jsonl, .csv or .json (COCO).")
        self._write_export = EXPORTS.get(suffix)
        self._export = followed(output) if output and self._write_export else None
        if output and self._export:
            beside_link = Path(f"{output}.jsonl")  # where the first release kept it
            output = beside_link if os.path.exists(beside_link) else Path(f"{self._export}.jsonl")
        self._journal = self.enter_context(Journal(output, settings)) if output else None
        self.given, self.resume, self.overwrite = given, resume, overwrite
        self.has_journal = self._journal is not None
        self.settings_text = json.dumps(settings)
        #: Whether there is an earlier run to complete, and whether this one has taken the journal over.
        self.is_resumed = self.has_begun = False
        #: What the run must remember. It is stored with the journal, if there is one.
        self.notes: dict[str, Any] = {}
        #: The files that the run reads.
        self.inputs: set[str] = set()
        #: The identities whose lines must go, if the journal has to be written anew.
        self._to_drop: set[str] | None = None
        #: Errors wait here while earlier results are still to be replaced.
        self._held: list[tuple[str, str, Stamp | None]] | None = None
        self._has_grown = False
        self._frames: Counter[str] = Counter()

    def url_key(self) -> str | None:
        """Return the key that the run to complete has named its URLs with, perhaps on another machine."""
        key = self._journal.stored_notes().get("url key") if self._journal and self.resume else None
        return key if isinstance(key, str) else None

    def open(self, sources: list[Source]) -> None:
        """Lock the journal, and check that it may be written or completed. Change no existing file."""
        journal = self._journal
        if journal is None:
            return
        journal.lock()
        files = [journal.path] if self._export is None else [self._export, journal.path]
        self.check_are_no_inputs(files)
        self.is_resumed = self.resume and journal.path.exists()
        if self.is_resumed:
            journal.check_settings()
            if journal.notes.get("first release") and "export" not in journal.notes:
                self._note_unedited_export(journal)
            journal.rename = Renamer(sources)
        else:
            self._check_files_are_free(journal, files)
            journal.notes["replaces until"] = self.overwrite and time.time()
            journal.notes["export"] = self._export and checksum(self._export)
        self.notes = journal.notes
        if any(source.url or source.refusal for source in sources):
            self.notes["url key"] = self.url_key() or own_key()

    def _check_files_are_free(self, journal: Journal, files: list[Path]) -> None:
        existing = list(filter(Path.exists, files))
        if not existing:
            return
        if self._export and journal.path in existing and not journal.is_ours():
            raise InputError(f"{journal.path} is not ours, and the run needs that name. Choose another output.")
        if self.resume and not self.overwrite:
            raise InputError(
                f"{existing[0]} exists, but its journal {journal.path} is gone, so its run cannot be resumed. "
                "Start again with --overwrite, or choose another output."
            )
        if not self.overwrite:
            raise InputError(f"{existing[0]} exists. Pass --resume to complete its run, or --overwrite to replace it.")
        if any(path.stat().st_size for path in existing):
            self._held = []

    def _note_unedited_export(self, journal: Journal) -> None:
        """Record the checksum of the export as the first release would have written it. That release recorded none."""
        if self._export and self._write_export and self._export.exists():
            with tempfile.TemporaryDirectory() as scratch, writing(Path(scratch)):
                self._write_export(journal.records, Path(scratch, "export"))
                journal.notes["export"] = checksum(Path(scratch, "export"))

    @property
    def is_from_first_release(self) -> bool:
        return bool(self.notes.get("first release"))

    def check_are_no_inputs(self, paths: list[Path]) -> None:
        """Refuse to replace a file that the run reads, under any of its names, or what is no plain file."""
        by_inode = {_inode(path): path for path in paths if path.exists()}
        if not by_inode:
            return
        for name in self.inputs:
            if clash := by_inode.get(_inode(name)):
                raise InputError(f"{clash} is one of the inputs. Choose another output.")
        for path in by_inode.values():
            if not path.is_file():
                raise InputError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}. Name a file.")

    def keep_to(self, flag: str, path: Path) -> bool:
        """Record a flag's path as the run's, and return whether it was recorded already.

        The run replaces what it finds there. A path that differs from the recorded one is refused.
        """
        if self._journal is None:
            return False
        place, earlier = self.place_of(path), self.notes.get(flag)
        if earlier and not is_same_place(earlier, place):
            raise InputError(
                f"The run was begun with {flag} {earlier['folder']}, not {path}. "
                "Resume with the same, or start again with --overwrite."
            )
        self.notes[flag] = place
        return bool(earlier)

    def place_of(self, path: Path) -> dict[str, str]:
        home = os.path.dirname(os.path.realpath(self._journal.path if self._journal else path))
        return {"folder": os.path.realpath(path), "from the journal": os.path.relpath(os.path.realpath(path), home)}

    def progress(self, sources: list[Source], is_spoilt: Callable[[Source], bool], summary: Summary) -> Progress:
        """Return what is left to do of the sources, and add the finished results to the summary."""
        journal = self._journal
        if journal is None or not self.is_resumed:
            return Progress(sources)
        progress = read_progress(journal, sources, is_spoilt, summary)
        if journal.has_old_names:
            warnings.warn(
                f"{journal.path} has URLs under other names than this run gives them, and they are renamed. "
                "--keep-query decides whether names have whole queries.",
                stacklevel=1,
            )
        if progress.outdated or progress.has_repeats or journal.has_old_names:
            self._to_drop = progress.outdated
        self._frames = progress.frames.copy()
        return progress

    def clean(self) -> None:
        """Remove the scratch files that a killed run has left."""
        if self._export:
            remove_scratch(self._export)
        if self._journal:
            self._journal.remove_scratch()
            if not self.is_resumed:
                self._remove_tracker_logs(self._journal)

    def start(self) -> None:
        """Begin the journal if that replaces nothing. Before the first file is saved, it should say where files go."""
        if self._journal and self._held is None and self._to_drop is None:
            self._begin(self._journal)

    def _begin(self, journal: Journal) -> None:
        if self.has_begun:
            return
        if self._to_drop is not None:
            journal.save_notes()  # with the key of the new names
            journal.rewrite_without(self._to_drop)
        journal.begin()
        self.has_begun = True

    def add(self, record: dict[str, Any], line: str, stamp: Stamp | None) -> None:
        if self._journal is None:
            return
        if "frame" in record:
            self._frames[identity(record["image"])] += 1
        waiting = self._held if self._held is not None else []
        waiting.append((record["image"], line, stamp))
        if self._held is not None and "error" in record:
            return
        self._held, self._has_grown = None, True
        self._begin(self._journal)
        for image, text, its_stamp in waiting:
            if its_stamp:
                self._journal.stamp(image, its_stamp)
            self._journal.append(text)

    def end_video(self, video: Source, stamp: Stamp | None) -> None:
        if self._journal and self._held is None:
            self._begin(self._journal)
            self._journal.stamp(video.name, (stamp or Stamp(0, 0, None))._replace(lines=self._frames[video.identity]))

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the journal's lines."""
        return self._journal.records() if self._journal else iter(())

    def frames_of(self, video: Source) -> Iterator[Detections]:
        """Yield the results that the journal has for a video's frames, each once."""
        last = -1
        for record in self.records():
            if record.get("frame", -1) > last and identity(record["image"]) == video.identity:
                last = record["frame"]
                yield Detections.from_dict(record)

    def tracker_log(self, video: Source, stamp: Stamp | None) -> TrackerLog | None:
        """Return the log for this version of a video file, with these settings."""
        if self._journal is None or video.is_live:
            return None
        version = [self.settings_text, video.identity, stamp and [stamp.size, stamp.checksum]]
        return TrackerLog(beside(self._journal.path, f"{digest(json.dumps(version))}.tracking"))

    def _remove_tracker_logs(self, journal: Journal) -> None:
        example = beside(journal.path, f"{digest('')}.tracking").name
        for path in journal.path.parent.glob(glob.escape(example).replace(digest(""), "?" * len(digest("")))):
            path.unlink(missing_ok=True)

    def save_notes(self) -> None:
        if self._journal:
            self._journal.save_notes()

    def checksum(self) -> int | None:
        """Return a number that changes with the rows."""
        return checksum(self._journal.path) if self._journal else None

    def finish(self) -> None:
        journal = self._journal
        if journal is None:
            return
        if self._held:
            raise InputError(
                f"No image could be done, so {self._export or journal.path} stays as it was. The first error: "
                + json.loads(self._held[0][1])["error"]
            )
        if self._held is not None:  # stopped before the first result
            return
        self._begin(journal)
        journal.finish()
        self._remove_tracker_logs(journal)
        export = self._export
        if not (export and self._write_export):
            return
        # One that is newer than the journal is complete, and may have been edited since.
        is_behind = not export.exists() or export.stat().st_mtime_ns < journal.path.stat().st_mtime_ns
        if self._has_grown or self._to_drop is not None or is_behind:
            with replacing(export) as scratch:
                self._write_export(journal.records, scratch)
                written = checksum(scratch)
                if export.exists() and checksum(export) not in (written, journal.notes.get("export")):
                    _set_aside(export)
            journal.notes["export"] = written
            journal.save_notes()


def is_same_place(earlier: dict[str, Any], place: dict[str, str]) -> bool:
    """Tell whether an output is where it was, or has moved together with the journal."""
    return any(earlier.get(key) == value for key, value in place.items())


def _set_aside(export: Path) -> None:
    names = (export.with_name(f"{export.stem}.edited-{number}{export.suffix}") for number in itertools.count(1))
    copy = export.rename(next(itertools.filterfalse(os.path.lexists, names)))
    warnings.warn(f"{export} may have been edited since it was written. That version is now {copy}.", stacklevel=1)


def _inode(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
