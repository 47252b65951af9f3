"""A JSON Lines file of results that survives being cut off at any byte.

Hidden files beside it hold the run's settings and a stamp of each image, so that a resumed run cannot mix in results
of another kind, or keep those of a picture that has been replaced.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from accel_detr.detect_job.stamps import Stamp, read_stamps
from accel_detr.detect_job.upgrade import FORMAT, Renamer, upgrade
from accel_detr.detection.results import json_line
from accel_detr.errors import InputError
from accel_detr.media.source import identity
from accel_detr.runs.files import (
    beside,
    difference,
    exclusive,
    followed,
    make_durable,
    read_settings,
    remove_scratch,
    replacing,
    writing,
)

_LINE_START = b'{"image": '


class Journal(contextlib.ExitStack):
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        super().__init__()
        self.path = followed(path)
        #: What the run has found out and must remember. It is stored with the settings, and not compared.
        self.notes: dict[str, Any] = {}
        #: Lines are read, and rewritten, with the names that this gives them.
        self.rename = Renamer([])
        self.has_old_names = False
        self._settings = {"format": FORMAT, **settings}
        self._settings_path, self._stamps_path = beside(self.path, "settings"), beside(self.path, "stamps")
        self._settings_beside_link = beside(path, "settings")  # where the first release kept them
        self._whole_bytes = 0
        self._file: BinaryIO
        self._stamps: BinaryIO

    def lock(self) -> None:
        self.enter_context(exclusive(self.path))

    def stored_notes(self) -> dict[str, Any]:
        """Return the notes as they are on the disk, unchecked."""
        notes = (read_settings(self._settings_path) or {}).get("notes")
        return notes if isinstance(notes, dict) else {}

    def remove_scratch(self) -> None:
        for path in (self.path, self._settings_path, self._stamps_path):
            remove_scratch(path)

    def check_settings(self) -> None:
        """Refuse a journal that was begun with other settings, and read its notes."""
        path = next(filter(os.path.lexists, (self._settings_path, self._settings_beside_link)), None)
        earlier = {"notes": {"unchecked": True}} if path is None else read_settings(path)
        if earlier is None or not isinstance(earlier.get("notes", {}), dict):
            raise InputError(f"{path} is damaged. Delete it to go on unchecked, or start again with --overwrite.")
        earlier = upgrade(earlier)
        notes = earlier.get("notes", {})
        if notes.get("unchecked"):  # for good: the settings of a later run say nothing of the first lines
            if any(True for _ in self.records()):
                self.notes = notes
                warnings.warn(
                    f"{self._settings_path} was missing, so it cannot be checked that {self.path} was begun with this "
                    "model and these settings. If it was not, start again with --overwrite.",
                    stacklevel=2,
                )
            return
        now = dict.fromkeys(name for name in earlier if name != "notes") | self._settings
        if notes.get("fast decode"):  # it goes on so, whether that is asked for or not
            now.pop("--fast-decode", None)
        if change := difference(earlier, now):
            raise InputError(
                f"{self.path} was begun with {change}. Resume with the same, or start again with --overwrite."
            )
        self.notes = notes

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the record on each complete line. A last line that was cut off is skipped."""
        return (record for record, _ in self._lines())

    def stamps(self) -> dict[str, Stamp]:
        """Return the stamps by their images' identities."""
        stamps = read_stamps(self._stamps_path)
        return {identity(self.rename(name)): stamp for name, stamp in stamps.items()}

    def is_ours(self) -> bool:
        """Tell whether the file is one of our journals, judging by how its first line starts."""
        with self.path.open("rb") as file:
            return _LINE_START.startswith(file.read(len(_LINE_START)).rstrip(b"\0"))

    def _lines(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        whole_bytes = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                torn = line.rstrip(b"\0")  # a power cut can leave zeros
                if not line.endswith(b"\n") and torn[: len(_LINE_START)] == _LINE_START[: len(torn)]:
                    break
                if line.strip():
                    yield self._renamed(self._parse(line, number), line)
                whole_bytes += len(line)
        self._whole_bytes = whole_bytes

    def _renamed(self, record: dict[str, Any], line: bytes) -> tuple[dict[str, Any], bytes]:
        old = record["image"]
        record["image"] = self.rename(old, record)
        if record["image"] == old:
            return record, line
        self.has_old_names = True
        if "error" in record:
            record["error"] = record["error"].replace(old, record["image"])
        return record, json_line(record).encode() + b"\n"

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            record = json.loads(line)
            if line.endswith(b"\n") and isinstance(record["image"], str) and _is_result(record):
                return record
        raise InputError(f"Line {number} of {self.path} is not a result of ours. Remove it, or choose another output.")

    def rewrite_without(self, images: Collection[str]) -> None:
        """Rewrite the journal without these images' lines and without repeated lines. The rest get their new names."""
        if self.has_old_names:
            stamps = read_stamps(self._stamps_path)
            with replacing(self._stamps_path) as scratch:
                scratch.write_bytes(b"".join(one.line(self.rename(name)) for name, one in stamps.items()))
        seen: set[tuple[str, int | None]] = set()
        with replacing(self.path) as scratch:
            with scratch.open("wb") as kept:
                for record, line in self._lines():
                    key = identity(record["image"]), record.get("frame", record.get("page"))
                    if key not in seen and key[0] not in images:
                        kept.write(line)
                        seen.add(key)
            make_durable(scratch)
        self._whole_bytes = self.path.stat().st_size

    def begin(self) -> None:
        """Open the journal for appending. Keep the lines that `records` has read, and drop the rest."""
        with writing(self.path):
            self._file, self._stamps = (
                self.enter_context(path.open("ab", buffering=0)) for path in (self.path, self._stamps_path)
            )
            if self.path.stat().st_size > self._whole_bytes:
                self._file.truncate(self._whole_bytes)
            if not self._whole_bytes:
                self._stamps.truncate(0)
        self.save_notes()

    def save_notes(self) -> None:
        with replacing(self._settings_path) as scratch:
            scratch.write_text(json.dumps(self._settings | {"notes": self.notes}))
            make_durable(scratch)

    def stamp(self, image: str, stamp: Stamp) -> None:
        self._write(self._stamps, stamp.line(image))

    def append(self, line: str) -> None:
        self._write(self._file, line.encode() + b"\n")

    def _write(self, file: BinaryIO, data: bytes) -> None:
        with writing(self.path):
            while data:
                data = data[file.write(data) :]

    def finish(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())


def _is_result(record: dict[str, Any]) -> bool:
    if "frame" in record and not (type(record["frame"]) is int and type(record["time"]) in (int, float)):
        return False
    if "page" in record and not (type(record["page"]) is int and type(record["pages"]) is int):
        return False
    if "detections" not in record:
        return isinstance(record["error"], str) and bool(record["error"])
    keys = {"label_id", "score", "box"}
    return all(
        isinstance(found, dict) and keys <= found.keys() and len(found["box"]) == 4 for found in record["detections"]
    )
