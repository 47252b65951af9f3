"""Fetches a URL, within limits of size and time."""

import base64
import contextlib
import http.client
import socket
import ssl
import threading
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from functools import cache
from http.cookiejar import CookieJar
from typing import Any

from accel_detr.errors import InputError
from accel_detr.media.source import Source
from accel_detr.media.urls import Url

LIMIT_BYTES = 200 * 2**20
LIMIT_SECONDS = 30.0
CERTIFICATE_ADVICE = "To accept a camera's own certificate, pass --insecure (insecure=True)"
_running: set["_Transfer"] = set()


@dataclass(frozen=True)
class Downloaded:
    """The body that a URL returned. A camera's URL gives another picture each time, so it is not fetched twice."""

    name: str
    body: bytes = field(repr=False)


class IsAStreamError(InputError):
    """Raised when a picture's URL leads to a live stream. `name` is its name as a stream, which lacks the path."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is a video stream. Pass --live (live=True in Python).")
        self.name = name


@dataclass(frozen=True)
class Request:
    """The options for fetching a URL."""

    headers: dict[str, str] = field(default_factory=dict)
    cookies: CookieJar | None = None
    is_for_a_picture: bool = True


@dataclass(frozen=True, repr=False)
class Reply:
    body: bytes
    #: The URL after redirects. It may hold secrets.
    final_url: str


def download(source: Source) -> Downloaded:
    return Downloaded(source.name, fetch(source, Request()).body)


def fetch(source: Source, request: Request) -> Reply:
    """Fetch the URL. One deadline covers its host's name, the connection, redirects, the headers and the body."""
    transfer = _Transfer(source, request)
    _running.add(transfer)
    try:
        threading.Thread(target=transfer.run, daemon=True).start()
        transfer.has_ended.wait(LIMIT_SECONDS)
        outcome = transfer.outcome
    finally:
        transfer.abandon()
        _running.discard(transfer)
    if isinstance(outcome, Reply):
        return outcome
    if isinstance(outcome, InputError):
        raise outcome
    raise InputError(f"Cannot download {source.name} {_cause_and_fix(outcome)}.")


def abandon_downloads() -> None:
    """End all running downloads, so that a program that is stopping need not wait for a server."""
    for transfer in list(_running):
        transfer.abandon()


class _TooLargeError(Exception):
    pass


class _Transfer(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """One download, which another thread can cut off."""

    def __init__(self, source: Source, request: Request) -> None:
        super().__init__(context=_tls_context(source.options.insecure))
        self._source, self._request = source, request
        self._connections: list[http.client.HTTPConnection] = []
        self.has_ended = threading.Event()
        self.outcome: Reply | Exception = TimeoutError()

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> Any:
        def connect(*arguments: Any, **more: Any) -> Any:
            if self.has_ended.is_set():
                raise TimeoutError
            self._connections.append(http_class(*arguments, **more))
            return self._connections[-1]

        return super().do_open(connect, req, **options)

    def abandon(self) -> None:
        self.has_ended.set()
        for connection in self._connections:
            with contextlib.suppress(OSError):
                if open_socket := connection.sock:
                    open_socket.shutdown(socket.SHUT_RDWR)

    def run(self) -> None:
        try:
            self.outcome = self._fetch()
        except Exception as error:
            self.outcome = error
        self.has_ended.set()

    def _fetch(self) -> Reply:
        url = self._source.url
        assert url is not None
        opener = urllib.request.build_opener(self, urllib.request.HTTPCookieProcessor(self._request.cookies))
        with opener.open(_request_for(url, self._request.headers), timeout=LIMIT_SECONDS) as response:
            kind = response.headers.get("Content-Type", "").lower()
            if self._request.is_for_a_picture and kind.startswith(("multipart/x-mixed-replace", "video/")):
                raise IsAStreamError(url.name(True, self._source.options))
            declared = response.headers.get("Content-Length", "")
            if declared.isdecimal() and int(declared) > LIMIT_BYTES:
                raise _TooLargeError
            body = bytearray()
            while True:
                chunk = response.read1(2**20)
                if self.has_ended.is_set():
                    raise TimeoutError
                if not chunk:
                    return Reply(bytes(body), response.url)
                body += chunk
                if len(body) > LIMIT_BYTES:
                    raise _TooLargeError


def _request_for(url: Url, headers: dict[str, str]) -> urllib.request.Request:
    # URLs copied from a browser's address bar have spaces and other scripts unescaped.
    escaped = urllib.parse.quote(url.without_login, safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(escaped, headers={"User-Agent": "accel-detr", **headers})
    if url.login:
        basic = base64.b64encode(urllib.parse.unquote_to_bytes(url.login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {basic}")
    return request


def _tls_context(insecure: bool) -> ssl.SSLContext:
    return _context_for(insecure, ssl.get_default_verify_paths())


@cache
def _context_for(insecure: bool, trusted: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Return a context, once for each set of trusted certificates. Loading those takes longer than most downloads."""
    context = ssl.create_default_context()
    if insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _cause_and_fix(error: BaseException) -> str:
    """Describe a failure in words of our own or the system's. Those of urllib and of servers may repeat the URL."""
    if isinstance(error, urllib.error.HTTPError):
        cause = f"HTTP Error {error.code}: {http.client.responses.get(error.code, 'unknown')}"
        if 300 <= error.code < 400:
            cause += ", with a redirect that cannot be followed"
    elif isinstance(error, urllib.error.URLError) and isinstance(error.reason, BaseException):
        return _cause_and_fix(error.reason)
    elif isinstance(error, ssl.SSLCertVerificationError):
        return f"(its certificate is not trusted: {error.verify_message.rstrip('.')}). {CERTIFICATE_ADVICE}"
    elif isinstance(error, TimeoutError):
        cause = f"it timed out after {LIMIT_SECONDS:g} s"
    elif isinstance(error, _TooLargeError):
        cause = f"it is larger than {LIMIT_BYTES / 2**20:g} MB"
    else:
        cause = getattr(error, "strerror", None) or type(error).__name__
    return f"({cause}). Check the URL and the network, or use a local file"
