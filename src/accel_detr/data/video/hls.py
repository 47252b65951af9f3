"""Fetches an HLS stream's playlists and segments for FFmpeg, which would check the first certificate and no other."""

import io
import re
import urllib.parse
from dataclasses import replace
from http.cookiejar import CookieJar
from typing import Any

from accel_detr.data.download import Request, fetch
from accel_detr.data.source import Source
from accel_detr.data.urls import parse_url
from accel_detr.errors import InputError

#: The formats in which FFmpeg opens further URLs by itself.
PLAYLIST_FORMATS = frozenset({"hls", "dash", "imf", "concat"})
_REFERENCE = re.compile(r'(?m)^[^#\s].*$|(?<=URI=")[^"]+')


class HlsFetcher:
    def __init__(self, source: Source) -> None:
        assert source.url is not None
        self._source, self._url = source, source.url
        self._cookies = CookieJar()

    def arguments(self) -> dict[str, Any]:
        """Return those for `av.open`."""
        options = {"http_persistent": "0", "http_multiple": "0", "protocol_whitelist": "http,https"}
        return {"file": self._url.without_login, "format": "hls", "options": options, "io_open": self._open}

    def _open(self, address: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        if address.startswith("crypto"):
            raise InputError(
                f"{self._source.name} has encrypted segments, whose servers' certificates cannot be checked. "
                "To read it unchecked, pass --insecure (insecure=True)."
            )
        if not address.lower().startswith(("http://", "https://")):
            raise InputError(f"The playlist of {self._source.name} leads to what is not HTTP. Check the stream.")
        url = parse_url(address)
        if not url.login and (url.scheme.lower(), url.host) == (self._url.scheme.lower(), self._url.host):
            url = replace(url, login=self._url.login)
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        reply = fetch(replace(self._source, url=url), Request(headers, self._cookies, is_for_a_picture=False))
        if not reply.body.startswith(b"#EXTM3U"):
            return io.BytesIO(reply.body)
        # After a redirect, FFmpeg would not know what its references are relative to.
        playlist = reply.body.decode(errors="replace")
        absolute = _REFERENCE.sub(lambda match: urllib.parse.urljoin(reply.final_url, match[0].strip()), playlist)
        return io.BytesIO(absolute.encode())
