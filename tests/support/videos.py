"""Small videos whose frames show their own number, and a camera on the loopback interface."""

import base64
import contextlib
import http.server
import io
import threading
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.support.server import send

RED = (220, 40, 30)


def numbered(number, size=(96, 64)):
    """Red in the top left corner, and the number in the lower half as eight bits of black and white."""
    pixels = np.full((size[1], size[0], 3), 128, np.uint8)
    pixels[:16, :16] = RED
    pixels[size[1] // 2 :] = (255 * (number >> np.arange(size[0]) * 8 // size[0] & 1))[:, None]
    return Image.fromarray(pixels)


def number_in(image):
    row = np.asarray(image)[-4, :, 1]
    return sum(int(row[(2 * bit + 1) * len(row) // 16] > 128) << bit for bit in range(8))


def write_video(
    path,
    frames,
    times=None,
    pixels="yuv420p",
    prepare=lambda stream: None,
    colours=None,
    codec="libx264",
    start=0,
    **options,
):
    """`frames` is a count or pictures. They come ten a second from frame `start` on, or at `times` in milliseconds."""
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w", options={"movflags": "+faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream(codec, 10, {"g": "5", "sc_threshold": "0", "threads": "1"} | options)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixels
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if colours:
            stream.codec_context.colorspace, stream.codec_context.color_range = colours
        prepare(stream)
        for number, image in enumerate(frames):
            conversion = dict(zip(("dst_colorspace", "dst_color_range"), colours or (), strict=False))
            frame = av.VideoFrame.from_image(image).reformat(format=pixels, **conversion)
            frame.pts, frame.time_base = (
                (times[number], Fraction(1, 1000)) if times else (start + number, Fraction(1, 10))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def send_parts(request, parts):
    """Answers as a Motion JPEG camera does, with up to 100 of these bodies a second, until the server stops."""
    send(request, Content_Length=None, Content_Type="multipart/x-mixed-replace; boundary=frame")
    for part in parts:
        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(part)}\r\n\r\n"
        request.wfile.write(head.encode() + part + b"\r\n")
        if request.server.is_stopped.wait(0.01):
            return


def jpegs(count=10**6):
    for number in range(count):
        numbered(number % 256).save(encoded := io.BytesIO(), "JPEG")
        yield encoded.getvalue()


def packets_of(path):
    """Where each frame's data starts in the file, and its length."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def played(path):
    """Each frame's time and picture."""
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_image()) for frame in container.decode(video=0)]


@contextlib.contextmanager
def camera(login="", per_connection=None, connections=None):
    """Motion JPEG over HTTP, at up to 100 frames a second. Yields its URL, and a list of the numbers sent so far."""
    sent, visits, stop = [], [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
                return self.answer(401, "WWW-Authenticate", 'Basic realm="camera"')
            visits.append(self.path)
            if connections and len(visits) > connections:
                return self.answer(503, "Content-Length", "0")
            self.answer(200, "Content-Type", "multipart/x-mixed-replace; boundary=frame")
            with contextlib.suppress(OSError):
                for _ in range(per_connection or 10**6):
                    numbered(len(sent) % 256).save(jpeg := io.BytesIO(), "JPEG")
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
                    self.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")
                    sent.append(len(sent))
                    if stop.wait(0.01):
                        break

        def answer(self, status, *header):
            self.send_response(status)
            self.send_header(*header)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://{login}{'@' * bool(login)}127.0.0.1:{server.server_port}/video.mjpg", sent
        finally:
            stop.set()
            server.shutdown()
