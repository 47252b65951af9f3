"""Fetches an HLS stream's playlists and segments for FFmpeg, which would check the first certificate and no other."""

import io
import re
import urllib.parse
from dataclasses import replace
from http.cookiejar import CookieJar
from typing import Any

from accel_detr.errors import InputError
from accel_detr.media.download import Request, fetch
from accel_detr.media.source import Source
from accel_detr.media.urls import parse_url

#: The formats in which FFmpeg opens further URLs by itself.
PLAYLIST_FORMATS = frozenset({"hls", "dash", "imf", "concat"})
_REFERENCE = re.compile(r'(?m)^[^#\s].*$|(?<=URI=")[^"]+')


class HlsFetcher:
    def __init__(self, source: Source) -> None:
        assert source.url is not None
        self._source, self._url = source, source.url
        self._cookies = CookieJar()
        self._failure: InputError | None = None

    def open(self, av: Any, timeout: float) -> Any:
        """Return the stream's container."""
        options = {"http_persistent": "0", "http_multiple": "0", "protocol_whitelist": "http,https"}
        try:
            return av.open(
                self._url.without_login,
                format="hls",
                options=options,
                io_open=self._file_for,
                timeout=timeout,
                metadata_errors="replace",
            )
        except av.FFmpegError:
            if self._failure:
                raise self._failure from None
            raise

    def _file_for(self, address: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        """Return the file that FFmpeg asks for, or an empty one on failure.

        FFmpeg goes on after an exception, and PyAV prints it.
        """
        try:
            return io.BytesIO(self._contents(address, options))
        except InputError as failure:
            self._failure = failure
            return io.BytesIO()

    def _contents(self, address: str, options: dict[str, str]) -> bytes:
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
            return reply.body
        # After a redirect, FFmpeg would not know what its references are relative to.
        playlist = reply.body.decode(errors="replace")
        absolute = _REFERENCE.sub(lambda match: urllib.parse.urljoin(reply.final_url, match[0].strip()), playlist)
        return absolute.encode()
