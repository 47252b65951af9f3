"""Fetches a URL, within limits of size and time."""

import base64
import http.client
import io
import time
import urllib.parse
import urllib.request

from accel_detr.data.addresses import split_login
from accel_detr.errors import InputError, one_line

LIMIT_BYTES = 200 * 2**20
LIMIT_SECONDS = 30.0


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def download(url: str) -> io.BytesIO:
    deadline = time.monotonic() + LIMIT_SECONDS
    body = io.BytesIO()
    try:
        # URLs copied from a browser's address bar have spaces and other scripts unescaped.
        scheme, login, rest = split_login(getattr(url, "whole", url))
        escaped = urllib.parse.quote(scheme + rest, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(escaped, headers={"User-Agent": "accel-detr"})
        if login:
            basic = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {basic}")
        with urllib.request.urlopen(request, timeout=LIMIT_SECONDS) as response:
            if response.headers.get("Content-Type", "").lower().startswith(("multipart/x-mixed-replace", "video/")):
                raise InputError(f"{url} is a video stream. Pass --live (live=True in Python).")
            declared = response.headers.get("Content-Length", "")
            if declared.isdecimal() and int(declared) > LIMIT_BYTES:
                raise OSError(f"it is larger than {LIMIT_BYTES / 2**20:g} MB")
            while chunk := response.read1(2**20):
                body.write(chunk)
                if body.tell() > LIMIT_BYTES:
                    raise OSError(f"it is larger than {LIMIT_BYTES / 2**20:g} MB")
                if time.monotonic() > deadline:
                    raise OSError(f"it took more than {LIMIT_SECONDS:g} s")
    except InputError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url} ({one_line(error)}). Check the URL and the network, or use a local file."
        ) from None
    body.seek(0)
    return body


class Fetched(str):
    """A URL that keeps what it gave, since a camera's gives another picture each time."""

    body: bytes

    @classmethod
    def of(cls, url: str) -> "Fetched":
        fetched = cls(url)
        fetched.body = download(url).getvalue()
        return fetched
