"""Takes URLs apart, and gives each a name that holds none of its secrets.

No list says what is secret. A name never has a login, a query, a value within the path, or a live stream's path.
In their place stands a code, so that different URLs get different names.
"""

import contextlib
import hmac
import ipaddress
import os
import re
import secrets
import urllib.parse
from dataclasses import dataclass, field
from functools import cache

from accel_detr.common import kernel_cache
from accel_detr.errors import InputError

SCHEMES = ("http", "https", "rtsp", "rtsps", "rtmp", "rtmps", "srt", "udp", "tcp")
#: What a code begins with.
HIDDEN = "hidden-"
_SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]+)://")
_HOST_AND_PORT = re.compile(r"(?P<host>\[[^\]]+\]|[^:\s]*)(:(?P<port>[0-9]{0,5}))?")
_KEY_BYTES = 16


@dataclass(frozen=True)
class UrlOptions:
    #: Whether every HTTP URL is a live stream.
    live: bool = False
    keep_query: bool = False
    #: Whether any certificate is accepted.
    insecure: bool = False
    #: What codes are made with. Default: this user's own.
    key: str | None = field(default=None, repr=False)

    def code_for(self, secret: str) -> str:
        """Return a keyed hash to show in place of a secret.

        Without the key, not even a short password can be guessed from it.
        """
        key = self.key or own_key()
        return HIDDEN + hmac.digest(key.encode(), secret.encode(errors="surrogatepass"), "sha256").hex()[:16]


@dataclass(frozen=True, repr=False)
class Url:
    scheme: str
    #: `user:password`, or empty.
    login: str
    #: The host's name with its port.
    host: str
    #: The path, the query and the fragment.
    rest: str

    @property
    def is_http(self) -> bool:
        return self.scheme.lower() in ("http", "https")

    @property
    def path(self) -> str:
        return re.split("[?#]", self.rest, maxsplit=1)[0]

    @property
    def without_login(self) -> str:
        return f"{self.scheme}://{self.host}{self.rest}"

    @property
    def whole(self) -> str:
        """Return the URL with its login escaped, so that every parser finds the same host."""
        if not self.login:
            return self.without_login
        login = urllib.parse.quote(self.login, safe="%:", errors="surrogateescape")
        return f"{self.scheme}://{login}@{self.host}{self.rest}"

    def name(self, is_live: bool, options: UrlOptions) -> str:
        """Return the URL as results and messages show it."""
        if self._may_be_a_login():
            return f"{self.scheme}://{options.code_for(self.without_login)}"
        origin = f"{self.scheme}://{self.host}"
        if is_live and self.path.strip("/"):
            query = self.rest.removeprefix(self.path) if options.keep_query else ""
            return f"{origin}/{options.code_for(self.without_login)}{query}"
        # Cameras also put their parameters into the path.
        first_value = re.search("[?#=]", self.rest)
        if options.keep_query or first_value is None:
            return self.without_login
        return origin + self.rest[: first_value.end()] + options.code_for(self.without_login)

    def login_mark(self, options: UrlOptions) -> str:
        """Return a suffix that tells this URL from the same one with another login."""
        return f"#{options.code_for(self.whole)}"

    def _may_be_a_login(self) -> bool:
        """Tell whether the host may be a part of a login, as in `admin:1234/5@camera/a.jpg`."""
        host, _, port = self.host.rpartition(":")
        if not (self.login or port.isdecimal()) or _is_this_machine_or_an_ip(host if port.isdecimal() else self.host):
            return False
        # Many files have names like logo@2x.png, and many sites have paths like /@name/.
        return bool(re.search(r"[^/]@[^/@]*/" if self.is_http else "@", self.rest))


def scheme_of(text: str) -> str | None:
    match = _SCHEME.match(text)
    return match[1] if match else None


def parse_url(text: str) -> Url:
    """Split a URL into its parts. An error says what is wrong and how to fix it, and quotes nothing but the scheme."""
    scheme, _, address = text.strip().partition("://")
    if scheme.lower() not in SCHEMES:
        raise InputError(f"{scheme} is not a scheme that can be read. Use a file, or one of {', '.join(SCHEMES)}")
    authority = re.split("[/?#]", address, maxsplit=1)[0]
    login, _, host = authority.rpartition("@")
    url = Url(scheme, login, host, address[len(authority) :])
    parts = _HOST_AND_PORT.fullmatch(host)

    if "@" not in url.rest:
        if parts is None or not host:
            raise InputError("its host or its port is not valid. Write it as scheme://user:password@host:port/path")
        return url
    if parts is None and not url.is_http and address.count("@") == 1:
        # What stands before the slash can be no host, so the slash is in the password.
        login, _, after = address.partition("@")
        return parse_url(f"{scheme}://{urllib.parse.quote(login, safe='%:', errors='surrogateescape')}@{after}")
    if parts is None or not _is_the_host(url, parts["host"], parts["port"]):
        raise InputError(
            "it is not clear where its login ends. In a password, write / ? # and @ as %2F %3F %23 and %40. "
            "After the host, write @ as %40"
        )
    return url


def _is_the_host(url: Url, host: str, port: str | None) -> bool:
    """Tell whether this is the host, although the @ that follows it could end a password."""
    if url.login:
        return bool(port) or _is_plainly_a_host(host)
    if port is None:
        return True
    return bool(port) and (url.is_http or _is_ip_address(host))


def _is_plainly_a_host(host: str) -> bool:
    return "." in host or _is_this_machine_or_an_ip(host)


def _is_this_machine_or_an_ip(host: str) -> bool:
    return host == "localhost" or _is_ip_address(host)


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True


@cache
def own_key() -> str:
    """Return the key that this user's codes are made with. Where it cannot be stored, it lasts for one process."""
    key = secrets.token_hex(_KEY_BYTES)
    path = kernel_cache.root() / "url-key"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(key)
    with contextlib.suppress(OSError, ValueError):
        stored = path.read_text()
        if len(stored) == len(key):
            return stored
    return key
