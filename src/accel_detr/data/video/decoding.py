"""Opens a video with PyAV, and turns its frames into the upright RGB pictures that a player shows."""

import os
import sys
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from accel_detr.data.addresses import has_scheme, with_escaped_login
from accel_detr.data.images import MAX_PIXELS
from accel_detr.data.video.names import is_camera
from accel_detr.errors import AccelDetrError, InputError

TIMEOUT_SECONDS = 10.0
_NETWORK = "http,https,tcp,tls,udp,rtp,rtsp,rtsps,rtmp,rtmps,srt,crypto,httpproxy"


class Frame(NamedTuple):
    #: Its place in the file, from 0. Of a live source, among the frames that have arrived.
    number: int
    #: Seconds since the first frame.
    time: float
    image: Image.Image
    #: How many frames of a live source were passed over before it, because the reader was busy.
    dropped: int = 0


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise AccelDetrError("Video needs PyAV: pip install 'accel-detr[video]'") from None
    return av


def open_video(name: str) -> tuple[Any, Any]:
    """The container and its picture stream. A file cannot lead to the network, nor a URL to a file."""
    av, options, kind = pyav(), {"protocol_whitelist": "file"}, None
    if has_scheme(name):
        place, options = with_escaped_login(name), {"protocol_whitelist": _NETWORK, "rtsp_flags": "prefer_tcp"}
    elif is_camera(name):
        place, kind, options = *_camera(name.removeprefix("camera:")), {}
    elif os.path.isfile(path := os.path.abspath(os.path.expanduser(name))):
        place = f"file:{path}"
    else:
        raise InputError(f"Video {name} does not exist, or is no file. Check the path.")
    try:
        timeout = TIMEOUT_SECONDS if has_scheme(name) else None
        container = av.open(place, format=kind, options=options, timeout=timeout, metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError) as error:
        fix = "Check that the file is whole" if place.startswith("file:") else "Check its address and its login"
        raise InputError(f"Cannot open video {name} ({cause_of(error)}). {fix}.") from None
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None or stream.width * stream.height > MAX_PIXELS:
        container.close()
        raise InputError(f"{name} has no pictures that can be decoded, of up to {MAX_PIXELS:,} pixels. Convert it.")
    return container, stream


def _camera(device: str) -> tuple[str, str]:
    if sys.platform == "darwin":
        return device, "avfoundation"
    if sys.platform == "win32":
        return f"video={device}", "dshow"
    return f"/dev/video{device}" if device.isdecimal() else device, "v4l2"


def cause_of(error: Exception) -> str:
    """Without the error's own text, which repeats the URL with its password."""
    return getattr(error, "strerror", None) or type(error).__name__


def picture_of(frame: Any) -> Image.Image:
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = a x + c y, and y' = b x + d y
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return Image.fromarray(np.ascontiguousarray(pixels))
