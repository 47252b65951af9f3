"""Brings a journal that an earlier release wrote up to today's format."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accel_detr.detection.detector import Detector
from accel_detr.media.source import Source

FORMAT = 2
#: What format 1 replaced by `***` in the URLs of photos, and in those of videos and streams.
_MASKED_IN_PHOTOS = re.compile(r"(?i)(?<=[?&;/_])((?:password|passwd|pwd|loginpas)=)[^&;]+")
_MASKED_IN_VIDEOS = re.compile(
    r"(?i)(?<=[?&;/_])([\w-]*(?:user(?:name)?|usr|pass(?:word|wd|phrase)?|pwd|pw|token|key|secret|auth|sig(?:nature)?"
    r"|credentials?|jwt|loginuse|loginpas)=)[^&;]+"
)


def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a journal's settings and notes as today's release stores them."""
    if stored.get("format") != 1:
        return stored
    notes = dict(stored.get("notes") or {"first release": True})
    roots = {}
    if "root" in notes:
        roots = dict.fromkeys(["--save-crops", "--save-video"], notes.pop("root"))
    if isinstance(notes.get("pictures"), dict):
        notes["--save-images"] = dict(notes.pop("pictures"))
        roots["--save-images"] = notes["--save-images"].pop("root", "")
    return stored | {"format": FORMAT, "notes": notes | {"roots": roots, "unsigned videos": True, "fast decode": True}}


def first_release_prepared_otherwise(detector: Detector) -> bool:
    """Tell whether the first release resized this model's pictures in another way, and so found other boxes."""
    settings = detector.preprocessing
    return bool(settings.sizing.frame) or not settings.antialias or detector.model.config.model_type == "lw_detr"


class Renamer:
    """Gives a journal's URLs the names that this run gives them.

    They may have those of format 1, or those of a run with another --keep-query or --live.
    """

    def __init__(self, sources: list[Source]) -> None:
        meanings = defaultdict(list)
        for source in sources:
            if source.url:
                for name in {source.name, *_other_names(source)}:
                    meanings[name].append(source)
        self._sources = {name: source for name, (source, *others) in meanings.items() if not others}

    def __call__(self, name: str, record: dict[str, Any] | None = None) -> str:
        """Return the current name for a journal line's source, or for a stamp's if no `record` is given."""
        source = self._sources.get(name)
        if source is None or source.url is None:
            return name
        if not source.is_video and (record is None or "frame" in record):  # it was read with --live
            return name
        if not source.is_video and record and " is a video stream." in record.get("error", ""):
            return source.url.name(True, source.options)
        return source.name


def _other_names(source: Source) -> Iterator[str]:
    url = source.url
    assert url is not None
    yield url.without_login
    yield (_MASKED_IN_VIDEOS if source.is_video else _MASKED_IN_PHOTOS).sub(r"\1***", url.without_login)
    for keep_query, is_live in itertools.product((False, True), repeat=2):
        name = url.name(is_live, replace(source.options, keep_query=keep_query))
        yield name
        if url.login:
            yield name + url.login_mark(source.options)
    if url.login:
        yield f"{url.scheme}://{url.login}@{url.host}{url.rest}"
