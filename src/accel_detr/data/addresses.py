"""URLs whose credentials must reach their server, and nothing else."""

import re
import urllib.parse

_SCHEME = re.compile(r"(?i)(https?|rtsps?|rtmps?|srt|udp|tcp)://")
_SECRET = re.compile(
    r"(?i)(?<=[?&;/_])([\w-]*(?:user(?:name)?|usr|pass(?:word|wd|phrase)?|pwd|pw|token|key|secret|auth|sig(?:nature)?"
    r"|credentials?|jwt|loginuse|loginpas)=)[^&;]+"
)
#: In a photo's URL, a key or a token may be what tells it from the others.
_PASSWORD = re.compile(r"(?i)(?<=[?&;/_])((?:password|passwd|pwd|loginpas)=)[^&;]+")


class Address(str):
    """Reads as the URL without its credentials."""

    whole: str

    @classmethod
    def of(cls, url: str, hides_parameters: bool = False) -> "Address":
        if isinstance(url, cls):
            return url
        scheme, _, rest = split_login(url)
        address = cls(scheme + (_SECRET if hides_parameters else _PASSWORD).sub(r"\1***", rest))
        address.whole = url
        return address


def has_scheme(name: str) -> bool:
    return bool(_SCHEME.match(name))


def split_login(url: str) -> tuple[str, str, str]:
    """The scheme with its slashes, `user:password` and the rest. People type any character in a password."""
    scheme, slashes, rest = url.partition("://")
    host = re.split("[/?#]", rest)[0]
    is_host = re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", host) and "@" not in host
    if "@" not in rest or (is_host and (scheme.lower().startswith("http") or ":" not in host)):
        return scheme + slashes, "", rest
    login, _, rest = rest.rpartition("@")
    return scheme + slashes, login, rest


def with_escaped_login(url: str) -> str:
    scheme, login, rest = split_login(getattr(url, "whole", url))
    return scheme + (f"{urllib.parse.quote(login, safe='%:')}@" if login else "") + rest
