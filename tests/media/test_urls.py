"""A login reaches its own server, and no secret reaches a name."""

import random
import urllib.parse
from functools import partial
from pathlib import Path

import pytest
import trustme

from accel_detr.errors import InputError
from accel_detr.media import urls
from accel_detr.media.finding import find_sources
from accel_detr.media.images import load_image
from accel_detr.media.source import Kind, Source
from accel_detr.media.urls import UrlOptions
from accel_detr.media.video.files import read_frames
from accel_detr.media.video.live import read_live
from tests.support.server import answering, picture, send
from tests.support.videos import jpegs, number_in, send_parts, write_video


def pattern_of(name):
    start, hidden, rest = name.partition(urls.HIDDEN)
    return f"{start}<code>{rest[16:]}" if hidden else name


@pytest.mark.parametrize(
    ("url", "login", "host", "kind", "name"),
    [
        ("https://me:x@host/a.jpg", "me:x", "host", "picture", "https://host/a.jpg"),
        (" HTTP://me:p@ss@host/a.MP4\t", "me:p@ss", "host", "video", "HTTP://host/a.MP4"),
        ("http://u:x@cam.example/logo@2x.png", "u:x", "cam.example", "picture", "http://cam.example/logo@2x.png"),
        (
            "https://a.example:80/@me/a@2x.jpg?k=1",
            "",
            "a.example:80",
            "picture",
            "https://a.example:80/@me/a@2x.jpg?<code>",
        ),
        ("http://admin:1234/5@cam/a.jpg", "", "admin:1234", "picture", "http://<code>"),
        ("http://john.doe:1234/5@cam/a.jpg", "", "john.doe:1234", "picture", "http://<code>"),
        ("http://admin:P@ss.w0rd/x@cam/a.jpg", "admin:P", "ss.w0rd", "picture", "http://<code>"),
        ("http://cam/a.mp4#t=1", "", "cam", "video", "http://cam/a.mp4#<code>"),
        ("http://cam/user=admin_password=x.jpg", "", "cam", "picture", "http://cam/user=<code>"),
        ("http://cam/user=admin_password=x_channel=1.mjpg", "", "cam", "live", "http://cam/<code>"),
        ("rtsp://admin:p/w#rd@cam:554/a", "admin:p/w#rd", "cam:554", "live", "rtsp://cam:554/<code>"),
        (
            "rtsp://u:x@cam.example/live?user=me@other.example",
            "u:x",
            "cam.example",
            "live",
            "rtsp://<code>",
        ),
        ("rtsp://192.0.2.1:554/live?user=me@other.example", "", "192.0.2.1:554", "live", "rtsp://192.0.2.1:554/<code>"),
        ("rtmp://[::1]:1935/live/KEY", "", "[::1]:1935", "live", "rtmp://[::1]:1935/<code>"),
        ("udp://@239.0.0.1:1234", "", "239.0.0.1:1234", "live", "udp://239.0.0.1:1234"),
    ],
)
def test_a_urls_parts_kind_and_name(url, login, host, kind, name):
    source, parsed = Source.of(url), urllib.parse.urlsplit(Source.of(url).url.whole)
    its_login, _, its_host = parsed.netloc.rpartition("@")
    assert (urllib.parse.unquote(its_login), its_host) == (login, host)
    assert (source.kind, pattern_of(source.name)) == (Kind(kind), name)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("rtsp://admin:1234/SECRET@cam/a", "not clear where its login ends"),
        ("rtsp://cam.example:554/live?user=SECRET@other.example", "not clear where its login ends"),
        ("rtsp://admin:p@SECRET/w#rd@cam:554/a", "not clear where its login ends"),
        ("http://admin:SECRET/x@cam/a.jpg", "%2F"),
        ("http://admin:SECRET", "port is not valid"),
        *((f"{scheme}://u:SECRET@cam/a.mp4", "one of http, https, rtsp") for scheme in ("ftp", "rtp", "mms", "sftp")),
        (Path("http://u:SECRET@cam/a.jpg"), "mistyped URL"),
        ("7,http://cam/a.jpg?key=SECRET", "mistyped URL"),
        *((f"{start}u:SECRET@cam/a.jpg", "mistyped URL") for start in ("", "//", "https//")),
        ("cam:9/a.jpg?sig=SECRET", "mistyped URL"),
    ],
)
def test_what_is_ambiguous_or_unknown_is_refused_without_its_secret(url, cause):
    source = Source.of(url)
    assert cause in source.refusal
    assert (source.url, "SECRET" in repr(source)) == (None, False)


def test_no_name_has_a_secret_and_no_two_are_alike():
    draw, names = random.Random(0), {}
    forms = ["{s}://u:{x}@cam.example/{n}.jpg", "{s}://cam.example/a.jpg?{x}", "{s}://u:p@cam.example/a.mp4?id={x}"]
    forms += ["{s}://cam.example/{x}/a.m3u8", "{s}://cam.example/p={x}"]
    for number in range(3000):
        marks = [draw.choice("&;=:%+ ,é/?#@") for _ in range(2)]
        form, scheme = draw.choice(forms), draw.choice(["http", "https", "rtsp"])
        if form.endswith("m3u8"):
            marks = [mark.strip("?#") for mark in marks]
        source = Source.of(form.format(s=scheme, n=number, x=f"SEC{marks[0]}RET{marks[1]}X{number}"))
        assert not any(part in repr(source) for part in ("SEC", "RET")), source
        assert names.setdefault(source.name, number) == number


def test_a_code_cannot_be_checked_against_guesses_without_the_users_key(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "own_key", urls.own_key.__wrapped__)
    names = []
    for user in ("one", "one", "other"):
        monkeypatch.setenv("ACCEL_DETR_CACHE", str(tmp_path / user))
        names.append(Source.of("http://cam/a.jpg?pin=1234").name)
    assert names[0] == names[1] != names[2]
    assert (tmp_path / "one/url-key").stat().st_mode & 0o077 == 0
    monkeypatch.setenv("ACCEL_DETR_CACHE", str(tmp_path / "one/url-key/no folder"))
    assert pattern_of(Source.of("http://cam/a.jpg?pin=1234").name) == "http://cam/a.jpg?<code>"


def test_sources_that_differ_in_their_logins_alone_are_both_done():
    found = find_sources([f"http://{login}cam/a.jpg" for login in ("a:1@", "b:2@", "a:1@", "")])
    assert [pattern_of(source.name) for source in found] == ["http://cam/a.jpg#<code>"] * 2 + ["http://cam/a.jpg"]
    assert len({source.name for source in found}) == 3


def test_keep_query_keeps_no_login_and_no_path_of_a_stream():
    names = [
        Source.of(f"http://u:x@cam/{rest}", UrlOptions(keep_query=True)).name
        for rest in ("a.jpg?id=7", "KEY.mjpg?id=7")
    ]
    assert list(map(pattern_of, names)) == ["http://cam/a.jpg?id=7", "http://cam/<code>?id=7"]


def first_picture(url, **options):
    source = Source.of(url, UrlOptions(**options))
    read = {Kind.VIDEO: read_frames, Kind.LIVE: read_live}.get(source.kind)
    return next(read(source)).image if read else load_image(source)


@pytest.fixture
def media(tmp_path):
    """An answer with a picture, a video or a stream, for whoever has logged in."""
    files = {suffix: write_video(tmp_path / f"a{suffix}", 10).read_bytes() for suffix in (".mp4", ".ts")}

    def answer(request):
        suffix = Path(request.path.partition("?")[0]).suffix
        if "Authorization" not in request.headers:
            send(request, status=401, WWW_Authenticate='Basic realm="camera"')
        elif suffix in files:
            send(request, files[suffix])
        elif suffix == ".mjpg":
            send_parts(request, jpegs(200))
        else:
            picture(request)

    return answer


@pytest.mark.parametrize("ending", ["png", "mp4", "mjpg"])
@pytest.mark.parametrize("form", ["/x@{other}/a.{ending}", "/a.{ending}?mail=me@{other}/a.{ending}"])
def test_an_at_sign_after_the_host_sends_the_password_nowhere_else(media, ending, form):
    with answering(media) as server, answering(media) as other:
        path = form.format(other=other.host, ending=ending)
        assert first_picture(f"http://u:SECRET@{server.host}{path}").size == (96, 64)
    assert ((path, "u:SECRET") in server.requests, other.requests) == (True, [])


@pytest.mark.parametrize("ending", ["png", "mp4", "mjpg"])
def test_a_redirect_does_not_take_the_password_to_another_server(media, ending):
    with answering(media) as other:

        def redirect(request):
            if "Authorization" not in request.headers:
                return media(request)
            send(request, status=302, Location=f"{other.url}/a.{ending}")

        with answering(redirect) as server, pytest.raises(InputError, match="401"):
            first_picture(f"http://u:SECRET@{server.host}/a.{ending}")
    assert {login for _, login in other.requests} == {""}


def redirect_to(origin, request):
    send(request, status=302, Location=origin + request.path)


@pytest.fixture
def authority(tmp_path, monkeypatch):
    """One that this process trusts."""
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "trusted.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    return trusted


@pytest.mark.parametrize("ending", ["png", "mp4", "mjpg"])
def test_certificates_are_checked(media, authority, ending):
    with answering(media, authority.issue_cert("127.0.0.1")) as server:
        assert first_picture(f"https://u:x@{server.host}/a.{ending}").size == (96, 64)
    for certificate in (trustme.CA().issue_cert("127.0.0.1"), authority.issue_cert("other.example")):
        with answering(media, certificate) as server:
            with pytest.raises(InputError, match="pass --insecure"):
                first_picture(f"https://u:x@{server.host}/a.{ending}")
            with (
                answering(partial(redirect_to, server.url)) as plain,
                pytest.raises(InputError, match="pass --insecure"),
            ):
                first_picture(f"{plain.url}/a.{ending}")
            assert server.requests == []
            assert first_picture(f"https://u:x@{server.host}/a.{ending}", insecure=True).size == (96, 64)


def send_playlist(request, *lines):
    text = "\r\n".join(["#EXTM3U", "#EXT-X-TARGETDURATION:1", *lines, "#EXT-X-ENDLIST"])
    send(request, text.encode(), Content_Type="application/vnd.apple.mpegurl")


@pytest.mark.parametrize("name", ["a.m3u8", "feed"])
def test_the_certificates_of_a_playlists_segments_are_checked_too(media, authority, name):
    def playlist(request):
        send_playlist(request, "#EXTINF:1,", f"https://u:x@{segments.host}/a.ts")

    with answering(playlist, authority.issue_cert("127.0.0.1")) as server:
        with answering(media, authority.issue_cert("127.0.0.1")) as segments:
            assert first_picture(f"{server.url}/{name}", live=True).size == (96, 64)
        with answering(media, trustme.CA().issue_cert("127.0.0.1")) as segments:
            with pytest.raises(InputError, match="pass --insecure"):
                first_picture(f"{server.url}/{name}", live=True)
            assert segments.requests == []
            assert first_picture(f"{server.url}/{name}", live=True, insecure=True).size == (96, 64)


def test_a_checked_playlist_may_redirect_set_cookies_and_name_ranges_of_bytes(tmp_path, authority):
    segment = write_video(tmp_path / "a.ts", 10).read_bytes()

    def answer(request):
        if request.path == "/a.m3u8":
            send(request, status=302, Location="/moved/a.m3u8", Set_Cookie="seen=1; Path=/")
        elif request.path == "/moved/a.m3u8":
            send_playlist(request, "#EXTINF:1,", f"#EXT-X-BYTERANGE:{len(segment)}@7", "a.ts")
        elif (request.headers["Range"], request.headers["Cookie"]) == (f"bytes=7-{len(segment) + 6}", "seen=1"):
            send(request, segment, 206)

    with answering(answer, authority.issue_cert("127.0.0.1")) as server:
        frames = list(read_live(Source.of(f"https://u:x@{server.host}/a.m3u8")))
    assert (number_in(frames[-1].image), server.requests[-1]) == (9, ("/moved/a.ts", "u:x"))


def test_encrypted_segments_are_not_fetched_unchecked(authority):
    def answer(request):
        if request.path == "/key":
            return send(request, bytes(16))
        send_playlist(request, '#EXT-X-KEY:METHOD=AES-128,URI="key"', "#EXTINF:1,", "a.ts")

    with answering(answer, authority.issue_cert("127.0.0.1")) as server, pytest.raises(InputError, match="--insecure"):
        first_picture(f"{server.url}/a.m3u8")
    assert [path for path, _ in server.requests] == ["/a.m3u8", "/key"]
