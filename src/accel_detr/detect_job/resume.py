"""Works out from a journal what is left to do."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from accel_detr.detect_job.journal import Journal
from accel_detr.detect_job.summary import Summary
from accel_detr.detection.videos import Position
from accel_detr.media.source import Source, identity
from accel_detr.media.tiff import MOST_PAGES


@dataclass
class Progress:
    """How far a run has come, and what is left to do. Sources are keyed by their identities."""

    todo: list[Source]
    #: The sources that have any line.
    begun: set[str] = field(default_factory=set)
    #: The sources whose lines no longer hold.
    outdated: set[str] = field(default_factory=set)
    has_repeats: bool = False
    #: How far each video has come, and how many frames it has.
    positions: dict[str, Position] = field(default_factory=dict)
    frames: Counter[str] = field(default_factory=Counter)

    def position_in(self, video: Source) -> Position:
        return self.positions.get(video.identity, Position())

    def advance(self, key: str, record: dict[str, Any]) -> None:
        tracks = [found.get("track_id") or 0 for found in record.get("detections", ())]
        highest = max([self.positions.get(key, Position()).track_id, *tracks])
        self.positions[key] = Position(record["frame"], record["time"], highest)
        self.frames[key] += 1


def read_progress(
    journal: Journal, sources: list[Source], is_spoilt: Callable[[Source], bool], summary: Summary
) -> Progress:
    """Return how far the journal's run has come with these sources. The lines that stay are added to the summary."""
    wanted = {source.identity: source for source in sources}
    stamps = journal.stamps()
    progress = Progress([])
    #: The sources with a line that is not a frame's: a photo's result, or any error.
    ended: set[str] = set()
    streams: dict[str, str] | None = None
    pages_seen: set[tuple[str, int]] = set()
    lacking_pages = _lacking_pages(journal)

    for record in journal.records():
        key = identity(record["image"])
        is_frame = "frame" in record
        if key not in wanted and "error" in record and not is_frame:
            streams = _names_as_streams(sources) if streams is None else streams
            key = streams.get(key, key)
        source = wanted.get(key)
        if source and key not in progress.begun:
            has_changed = key in stamps and not stamps[key].fits(source.name)
            if has_changed or key in lacking_pages or (not source.is_video and is_spoilt(source)):
                progress.outdated.add(key)
        progress.begun.add(key)

        if is_frame:
            is_repeat = record["frame"] <= progress.positions.get(key, Position()).frame
        else:
            is_repeat = (key, record["page"]) in pages_seen if "page" in record else key in ended
            if "page" in record:
                pages_seen.add((key, record["page"]))
            ended.add(key)
        if is_repeat:
            progress.has_repeats = True
        elif source and key not in progress.outdated:
            summary.add(record, source)
            if is_frame:
                progress.advance(key, record)

    def is_done(source: Source) -> bool:
        """Tell whether a source needs no more work.

        A video is done once it has its error, or all the lines that its stamp counts. A stream never is.
        """
        key = source.identity
        if source.is_live or key in progress.outdated:
            return False
        return key in ended or (key in progress.frames and key in stamps and stamps[key].lines == progress.frames[key])

    progress.todo = [source for source in sources if not is_done(source)]
    written = journal.path.stat().st_mtime
    unstamped = [wanted[key].name for key in ended & wanted.keys() - stamps.keys() - progress.outdated]
    newer = [name for name in unstamped if os.path.exists(name) and os.path.getmtime(name) > written]
    for names, remark in (
        (progress.begun - wanted.keys(), "also has {} images that are not among the sources. They stay"),
        (
            progress.outdated,
            "has {} images that have changed, or whose pictures or pages are cut off. They are done again",
        ),
        (newer, "is older than {} of its images, such as {}. If they have changed, delete their lines"),
    ):
        if names:
            warnings.warn(f"{journal.path} {remark.format(len(names), min(names))}.", stacklevel=1)
    return progress


def _lacking_pages(journal: Journal) -> set[str]:
    """Return the files that have lines for some of their pages only."""
    missing: dict[str, set[int]] = {}
    for record in journal.records():
        if "page" in record:
            key = identity(record["image"])
            if key not in missing:
                missing[key] = set(range(1, min(record["pages"], MOST_PAGES) + 1))
            missing[key].discard(record["page"])
    return {key for key, pages in missing.items() if pages}


def _names_as_streams(sources: list[Source]) -> dict[str, str]:
    """Return each URL source's identity, keyed by the name that it is refused under if it is really a stream."""
    return {source.url.name(True, source.options): source.identity for source in sources if source.url}
