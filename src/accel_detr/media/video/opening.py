"""Opens a video file, a URL or a camera with PyAV."""

import contextlib
import errno
import os
import ssl
import sys
from typing import Any

from accel_detr.common.validation import MAX_PIXELS
from accel_detr.errors import AccelDetrError, InputError
from accel_detr.media.download import CERTIFICATE_ADVICE
from accel_detr.media.images import check_size
from accel_detr.media.source import Source
from accel_detr.media.video.hls import PLAYLIST_FORMATS, HlsFetcher

#: How long a connection, and each packet, may take.
TIMEOUT_SECONDS = 10.0
_NETWORK = "http,https,tcp,tls,udp,rtp,rtsp,rtsps,rtmp,rtmps,srt,crypto,httpproxy"


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise AccelDetrError("Video needs PyAV. In the checkout, run: pip install '.[video]'") from None
    return av


def open_video(source: Source, max_pixels: int = MAX_PIXELS) -> tuple[Any, Any]:
    """Return the container and its picture stream. A file cannot lead to the network, nor a URL to a file."""
    av = pyav()
    try:
        container = _open_container(source)
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InputError(f"Cannot open video {source.name} ({cause_of(error)}). {_fix_for(source, error)}.") from None
    try:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{source.name} has no pictures that can be decoded. Convert it to H.264.")
        if stream.width:  # a stream may not have told it yet
            check_size(f"Video {source.name}", (stream.width, stream.height), max_pixels)
    except InputError:
        container.close()
        raise
    return container, stream


def _open_container(source: Source) -> Any:
    av, arguments = pyav(), _arguments_for(source)
    url = source.url
    if url is None or url.scheme.lower() != "https" or source.options.insecure:
        return av.open(**arguments, metadata_errors="replace")
    if not url.path.lower().endswith(".m3u8"):
        arguments["options"]["format_whitelist"] = ",".join(av.formats_available - PLAYLIST_FORMATS)
        with contextlib.suppress(av.error.ArgumentError):  # it is a playlist by another name
            return av.open(**arguments, metadata_errors="replace")
    return HlsFetcher(source).open(av, TIMEOUT_SECONDS)


def _arguments_for(source: Source) -> dict[str, Any]:
    if source.url:
        options = {"protocol_whitelist": _NETWORK, "rtsp_flags": "prefer_tcp", **_tls_options(source.options.insecure)}
        if not source.is_live:
            options["reconnect"] = "1"  # servers drop a reader that is as slow as a model
        url = source.url.whole
        scheme = source.url.scheme
        return {"file": scheme.lower() + url.removeprefix(scheme), "options": options, "timeout": TIMEOUT_SECONDS}
    if source.is_live:
        return _camera(source.name.removeprefix("camera:"))
    path = os.path.abspath(os.path.expanduser(source.name))
    if not os.path.isfile(path):
        raise InputError(f"Video {source.name} does not exist, or is no file. Check the path.")
    return {"file": f"file:{path}", "options": {"protocol_whitelist": "file"}}


def _tls_options(insecure: bool) -> dict[str, str]:
    """Have certificates checked against those that Python trusts. PyAV looks where few systems keep any."""
    if insecure:
        return {"tls_verify": "0"}
    import certifi

    return {"tls_verify": "1", "ca_file": ssl.get_default_verify_paths().cafile or certifi.where()}


def _camera(device: str) -> dict[str, Any]:
    if sys.platform == "darwin":
        # The default is 29.97, which built-in cameras refuse.
        return {"file": device, "format": "avfoundation", "options": {"framerate": "30"}}
    if sys.platform == "win32":
        return {"file": f"video={device}", "format": "dshow"}
    return {"file": f"/dev/video{device}" if device.isdecimal() else device, "format": "v4l2"}


def _fix_for(source: Source, error: Exception) -> str:
    if source.is_file:
        return "Check that the file is whole"
    if source.url is None and sys.platform == "win32":
        return 'On Windows, a camera goes by its name, such as "camera:Integrated Webcam"'
    if source.url is None:
        return "Check that the camera is there, and that no other program uses it"
    if isinstance(error, pyav().ProtocolNotFoundError):
        return f"This build of PyAV has no {source.url.scheme.lower()}. Use another protocol, or a PyAV that has it"
    # FFmpeg has no code of its own for a certificate that it refuses.
    if getattr(error, "errno", None) == errno.EIO and not source.options.insecure:
        return f"Check its address, and that its certificate is trusted. {CERTIFICATE_ADVICE}"
    return "Check its address and its login"


def cause_of(error: Exception) -> str:
    """Describe a failure without the error's own text, which repeats the URL with its password."""
    if isinstance(error, pyav().ExitError):
        return f"it sent nothing usable for {TIMEOUT_SECONDS:g} s"
    return getattr(error, "strerror", None) or type(error).__name__
