"""`Source`: one picture, video or stream, with where to read it and the name to show."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from accel_detr.errors import InputError
from accel_detr.media.urls import Url, UrlOptions, parse_url, scheme_of

VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx", ".ogv", ".ogm"),
    *(".mpg", ".mpeg", ".mpe", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".wmv", ".asf", ".flv", ".rm", ".rmvb"),
    *(".mxf", ".dv", ".dav", ".nut", ".ivf", ".y4m", ".mjpg", ".mjpeg"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".m1v", ".m2v", ".mpv"),
)
_STREAM_EXTENSIONS = (".mjpg", ".mjpeg", ".m3u8", ".flv")
_CAMERA = re.compile(r"camera:.+|/dev/video\d+")
_MISTYPED_URL = re.compile(
    r"://"  # with other text in front
    r"|^\W?[a-zA-Z]{2,}(:[/\\]|//)"  # with a slash lost, as `Path` does it, or the colon
    r"|:[^/\\:]*@"  # a login
    r"|^[\w.:-]+/[^?]*\?[\w.-]+=[^*]*$"  # a query, and no scheme
)


class Kind(Enum):
    PICTURE = "picture"
    VIDEO = "video"
    LIVE = "live"


@dataclass(frozen=True)
class Source:
    #: The only part that may reach a result, a file or a message. For a file or a camera, it is also where to read.
    name: str
    kind: Kind = Kind.PICTURE
    url: Url | None = field(default=None, repr=False)
    options: UrlOptions = field(default=UrlOptions(), repr=False)
    #: Why it cannot be read, if its name alone shows that.
    refusal: str | None = None
    #: What its name ends in, where another source differs in its login alone.
    mark: str = ""

    @classmethod
    def of(cls, given: "str | os.PathLike[str] | Source", options: UrlOptions | None = None) -> "Source":
        """Return the `Source` for a path, URL or camera. A picture with a video's name is a picture."""
        if isinstance(given, Source):
            return given
        text, options = os.fsdecode(given), options or UrlOptions()
        if scheme_of(text):
            return _of_url(text, options)
        if is_camera(text):
            return cls(text, Kind.LIVE)
        if _MISTYPED_URL.search(text) and not os.path.lexists(text):
            name = options.code_for(text)
            fix = "Write a URL as text, in the form scheme://user:password@host/path"
            return cls(name, refusal=f"A source that looks like a mistyped URL ({name}) does not exist. {fix}.")
        is_video = text.lower().endswith(VIDEO_EXTENSIONS) and not has_image_header(os.path.expanduser(text))
        return cls(text, Kind.VIDEO if is_video else Kind.PICTURE)

    @property
    def is_video(self) -> bool:
        """Tell whether the source has frames: a video file, a camera or a stream."""
        return self.kind is not Kind.PICTURE

    @property
    def is_live(self) -> bool:
        return self.kind is Kind.LIVE

    @property
    def is_file(self) -> bool:
        return not (self.url or self.is_live or self.refusal)

    @property
    def identity(self) -> str:
        return identity(self.name)

    @property
    def lasting_identity(self) -> str:
        """Return an identity that is the same with and without `keep_query`, for the files made from this source."""
        if self.url is None:
            return self.identity
        return self.url.name(self.is_live, replace(self.options, keep_query=False)) + self.mark


def _of_url(text: str, options: UrlOptions) -> Source:
    try:
        url = parse_url(text)
    except InputError as fault:
        name = f"{scheme_of(text)}://{options.code_for(text)}"
        return Source(name, refusal=f"Cannot read {name}: {fault}.")
    path = url.path.lower()
    if options.live or not url.is_http or path.endswith(_STREAM_EXTENSIONS):
        kind = Kind.LIVE
    elif path.endswith(VIDEO_EXTENSIONS):
        kind = Kind.VIDEO
    else:
        kind = Kind.PICTURE
    return Source(url.name(kind is Kind.LIVE, options), kind, url, options)


def told_apart(items: Iterable[Any]) -> list[Any]:
    """Return the items, with a code after the names of sources that differ in their logins alone."""
    items = list(items)
    logins = defaultdict(set)
    for item in items:
        if isinstance(item, Source) and item.url:
            logins[item.name].add(item.url.login)
    for place, item in enumerate(items):
        if isinstance(item, Source) and item.url and item.url.login and len(logins[item.name]) > 1:
            mark = item.url.login_mark(item.options)
            items[place] = replace(item, name=item.name + mark, mark=mark)
    return items


def identity(name: str) -> str:
    """Return one spelling for all names of a source."""
    return name if is_remote(name) else os.path.abspath(name)


def is_remote(name: str) -> bool:
    """Tell whether this is the name of a URL or a camera."""
    return scheme_of(name) is not None or is_camera(name)


def is_camera(name: str) -> bool:
    return bool(_CAMERA.fullmatch(name)) and not os.path.isfile(name)


def has_image_header(path: str) -> bool:
    """Tell whether a file begins as a picture does. Raw photos begin as TIFFs do, and Motion JPEG as a photo does."""
    if not os.path.isfile(path) or path.lower().endswith((".mjpg", ".mjpeg")):
        return False
    try:
        with open(path, "rb") as file:
            header = file.read(12)
    except OSError:
        return False
    return header.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a")) or header[8:] == b"WEBP"
