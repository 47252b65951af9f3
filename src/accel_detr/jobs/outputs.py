"""What `detect` writes. It replaces only its own files and those named with --overwrite, once it has a result."""

import contextlib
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

from accel_detr.data.sources import ANNOTATED_SUFFIX, identity, is_video
from accel_detr.data.video.names import is_live
from accel_detr.detection.videos import Position
from accel_detr.errors import InputError
from accel_detr.jobs.exports import EXPORTS
from accel_detr.jobs.files import checksum, exclusive, followed, replacing, writing
from accel_detr.jobs.journal import Journal
from accel_detr.jobs.pictures import PictureFolder
from accel_detr.jobs.stamps import Stamp

_JOURNAL_SUFFIXES = (".jsonl", ".ndjson")


class Outputs(contextlib.ExitStack):
    """The journal, the CSV or COCO file that is made from it, and the folder of pictures. Each may be absent."""

    def __init__(
        self, output: Path | None, folder: Path | None, settings: dict[str, Any], resume: bool, overwrite: bool
    ) -> None:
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
        self._folder, self._run = folder, json.dumps(settings)
        self._resume, self._overwrite = resume, overwrite
        self._outdated: set[str] | None = None
        #: Errors wait here while earlier results are still to be replaced.
        self._held: list[tuple[str, str, Stamp | None]] | None = None
        self._has_begun = self._has_grown = False
        self.pictures: PictureFolder | None = None
        #: How far each video has come, by its identity.
        self.positions: dict[str, Position] = {}
        self._lines_of_videos: Counter[str] = Counter()

    def plan(self, images: list[str], inputs: Sequence[str], on_done: Callable[[dict[str, Any]], None]) -> list[str]:
        """The images that are left to do. `on_done` gets the others' records. Changes no existing file."""
        journal = self._journal
        if journal:
            journal.lock()
        if self._folder:
            self.enter_context(exclusive(self._folder / "pictures", shown_as=self._folder))
        files = [path for path in (self._export, journal and journal.path) if isinstance(path, Path)]
        check_replaceable(files, [*inputs, *images])
        resumed = journal if self._resume and journal is not None and journal.path.exists() else None
        if resumed:
            resumed.check_settings()
        else:
            self._check_files_are_free(files)
        if resumed and not resumed.notes:
            resumed.notes["first release"] = True
            self._note_unedited_export(resumed)
        passed_over = set(images) - set(images := self._place_pictures(images, resumed))
        todo = self._left_to_do(resumed, images, on_done) if resumed else images
        if self.pictures:
            firsts = [one for name in todo for one in (self.pictures.frames_of(name) if is_video(name) else [name])]
            check_replaceable(list(map(self.pictures.path_for, firsts)), [*{*inputs} - passed_over, *images])
            self._check_pictures_are_free(self.pictures, firsts, resumed.notes if resumed else {})
        if journal and not resumed:
            journal.notes |= {
                "replaces until": self._overwrite and time.time(),
                "export": self._export and checksum(self._export),
            }
        return todo

    def _check_files_are_free(self, files: list[Path]) -> None:
        if not (existing := list(filter(Path.exists, files))) or self._journal is None:
            return
        journal = self._journal.path
        if self._export and journal in existing and not self._journal.is_ours():
            raise InputError(f"{journal} is not ours, and the run needs that name. Choose another output.")
        if self._resume and not self._overwrite:
            raise InputError(
                f"{existing[0]} exists, but its journal {journal} is gone, so its run cannot be resumed. "
                "Start again with --overwrite, or choose another output."
            )
        if not self._overwrite:
            raise InputError(f"{existing[0]} exists. Pass --resume to complete its run, or --overwrite to replace it.")
        self._held = [] if any(path.stat().st_size for path in existing) else None

    def _note_unedited_export(self, journal: Journal) -> None:
        """The first release did not note what it had written."""
        if self._export and self._write_export and self._export.exists():
            with tempfile.TemporaryDirectory() as scratch, writing(Path(scratch)):
                self._write_export(journal.records, Path(scratch, "export"))
                journal.notes["export"] = checksum(Path(scratch, "export"))

    def _place_pictures(self, images: list[str], resumed: Journal | None) -> list[str]:
        """Returns the images without those that are pictures of the others, which a shell's glob takes in."""
        if self._folder is None:
            return images
        notes = self._journal.notes if self._journal else {}
        earlier = notes.get("pictures", {})
        place = self._same_place("--save-images", self._folder, earlier)
        done = [record["image"] for record in resumed.records()] if resumed and not earlier else []
        pictures = self.pictures = PictureFolder(self._folder, [*images, *done], earlier.get("root"), self._run)
        notes["pictures"] = place | {"root": pictures.root}
        if not any(name.endswith(ANNOTATED_SUFFIX) for name in images):
            return images
        made = {os.path.abspath(pictures.path_for(name)) for name in images}
        return [name for name in images if identity(name) not in made]

    def keep_to(self, flag: str, path: Path) -> None:
        """A resumed run replaces what it finds in its places, so it may not be given others."""
        if self._journal:
            self._journal.notes[flag] = self._same_place(flag, path, self._journal.notes.get(flag, {}))

    def _same_place(self, flag: str, path: Path, earlier: dict[str, str]) -> dict[str, str]:
        """It may have moved together with the journal."""
        home = os.path.dirname(os.path.realpath(self._journal.path if self._journal else path))
        place = {"folder": os.path.realpath(path), "from the journal": os.path.relpath(os.path.realpath(path), home)}
        if earlier and all(earlier[key] != value for key, value in place.items()):
            raise InputError(
                f"The run was begun with {flag} {earlier['folder']}, not {path}. "
                "Resume with the same, or start again with --overwrite."
            )
        return place

    def _left_to_do(self, journal: Journal, images: list[str], on_done: Callable[[dict[str, Any]], None]) -> list[str]:
        wanted, stamps, written = set(map(identity, images)), journal.stamps(), journal.path.stat().st_mtime
        seen, outdated, doubtful, has_repeats = set(), set(), [], False
        filmed: set[str] = set()
        for record in journal.records():
            key = identity(name := record["image"])
            if "frame" in record:
                if key not in filmed and key in wanted and key in stamps and not stamps[key].fits(name):
                    outdated.add(key)
                filmed.add(key)
                if record["frame"] <= self.positions.get(key, Position()).frame:
                    has_repeats = True
                elif key in wanted and key not in outdated:
                    self._advance(key, record)
                    on_done(record)
                continue
            has_repeats |= key in seen
            if key in wanted and key not in seen:
                if (key in stamps and not stamps[key].fits(name)) or (self.pictures and self.pictures.is_cut_off(name)):
                    outdated.add(key)
                else:
                    on_done(record)
                    doubtful += [name] * (
                        key not in stamps and os.path.exists(name) and os.path.getmtime(name) > written
                    )
            seen.add(key)
        # A video is done once it has its error, or all the lines that its stamp counts. A live one never is.
        seen |= {
            key
            for key in filmed
            if key not in wanted or getattr(stamps.get(key), "lines", None) == self._lines_of_videos[key]
        }
        seen -= {identity(name) for name in images if is_live(name)}
        self._outdated = outdated if outdated or has_repeats else None
        for names, remark in (
            (seen - wanted, "also has {} images that are not among the sources. They stay"),
            (outdated, "has {} images that have changed, or whose pictures are cut off. They are done again"),
            (doubtful, "is older than {} of its images, such as {}. If they have changed, delete their lines"),
        ):
            if names:
                warnings.warn(f"{journal.path} {remark.format(len(names), min(names))}.", stacklevel=1)
        return [name for name in images if identity(name) not in seen or identity(name) in outdated]

    def _advance(self, key: str, record: dict[str, Any]) -> None:
        tracks = [found.get("track_id") or 0 for found in record.get("detections", ())]
        highest = max([self.positions.get(key, Position()).track_id, *tracks])
        self.positions[key] = Position(record["frame"], record["time"], highest)
        self._lines_of_videos[key] += 1

    def _check_pictures_are_free(self, pictures: PictureFolder, todo: list[str], notes: dict[str, Any]) -> None:
        for name in [] if self._overwrite else todo:
            if not (path := pictures.path_for(name)).exists():
                continue
            is_own = pictures.is_own(name) or (notes.get("first release") and pictures.is_unsigned(name))
            if not ((self._resume and is_own) or path.stat().st_mtime < notes.get("replaces until", 0)):
                raise InputError(f"{path} exists, and is not from this run. Move it away, or pass --overwrite.")

    @property
    def is_from_first_release(self) -> bool:
        return bool(self._journal and self._journal.notes.get("first release"))

    def add(self, record: dict[str, Any], line: str, stamp: Stamp | None) -> None:
        if self._journal is None:
            return
        self._lines_of_videos.update([identity(record["image"])] * ("frame" in record))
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

    def end_video(self, name: str, stamp: Stamp | None) -> None:
        if self._journal and self._has_begun:
            lines = self._lines_of_videos[identity(name)]
            self._journal.stamp(name, (stamp or Stamp(0, 0, None))._replace(lines=lines))

    def records(self) -> Iterator[dict[str, Any]]:
        """The journal's."""
        return self._journal.records() if self._journal else iter(())

    def remembered(self, name: str, value: Any) -> Any:
        """What the run noted under this name when it began."""
        return self._journal.notes.setdefault(name, value) if self._journal else value

    def start(self) -> None:
        """Before the first picture is saved, a new run's journal must say where pictures go."""
        if self._journal and self._held is None and self._outdated is None:
            self._begin(self._journal)

    def _begin(self, journal: Journal) -> None:
        if not self._has_begun:
            if self._outdated is not None:
                journal.drop(self._outdated)
            journal.begin()
            self._has_begun = True

    def finish(self) -> None:
        if (journal := self._journal) is None:
            return
        if self._held:
            raise InputError(
                f"No image could be done, so {self._export or journal.path} stays as it was. The first error: "
                + json.loads(self._held[0][1])["error"]
            )
        self._begin(journal)
        journal.finish()
        export = self._export
        if not (export and self._write_export):
            return
        # One that is newer than the journal is complete, and may have been edited since.
        if self._has_grown or not export.exists() or export.stat().st_mtime_ns < journal.path.stat().st_mtime_ns:
            with replacing(export) as scratch:
                self._write_export(journal.records, scratch)
                written = checksum(scratch)
                if export.exists() and checksum(export) not in (written, journal.notes.get("export")):
                    _set_aside(export)
            journal.notes["export"] = written
            journal.save_notes()


def _set_aside(export: Path) -> None:
    names = (export.with_name(f"{export.stem}.edited-{number}{export.suffix}") for number in itertools.count(1))
    copy = export.rename(next(itertools.filterfalse(os.path.lexists, names)))
    warnings.warn(f"{export} may have been edited since it was written. That version is now {copy}.", stacklevel=1)


def check_replaceable(outputs: list[Path], inputs: list[str]) -> None:
    by_inode = {_inode(path): path for path in outputs if path.exists()}
    if by_inode and (clash := next((by_inode[key] for name in inputs if (key := _inode(name)) in by_inode), None)):
        raise InputError(f"{clash} is one of the inputs. Choose another output.")
    if other := next(itertools.filterfalse(Path.is_file, by_inode.values()), None):
        raise InputError(f"{other} is {'a folder' if other.is_dir() else 'a pipe or a device'}. Name a file.")


def _inode(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
