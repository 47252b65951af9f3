"""Brings a journal that an earlier release wrote up to today's format."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accel_detr.data.source import Source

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
    return stored | {"format": FORMAT, "notes": notes | {"roots": roots, "unsigned videos": True}}


def renamings(sources: list[Source]) -> dict[str, str]:
    """Map the other names that these URLs may have in a journal to those that they have now.

    Those are the names of format 1, and the ones from a run with another --keep-query or --live.
    """
    meanings = defaultdict(set)
    for source in sources:
        if source.url:
            for name in (source.name, *_other_names(source)):
                meanings[name].add(source.name)
    return {old: new for old, (new, *others) in meanings.items() if not others and old != new}


def _other_names(source: Source) -> Iterator[str]:
    url = source.url
    assert url is not None
    yield url.without_login
    yield (_MASKED_IN_VIDEOS if source.is_video else _MASKED_IN_PHOTOS).sub(r"\1***", url.without_login)
    if url.login:
        yield f"{url.scheme}://{url.login}@{url.host}{url.rest}"
    for keep_query in (False, True):
        for is_live in {False, source.is_live}:
            yield url.name(is_live, replace(source.options, keep_query=keep_query))
