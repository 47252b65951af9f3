import contextlib
import itertools
import threading
import time
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from accel_detr.errors import InputError
from accel_detr.media.source import Source
from accel_detr.media.video import files, hdr, live, opening
from accel_detr.media.video.encoding import VideoWriter
from tests.support.photos import photo
from tests.support.server import answering, send
from tests.support.videos import RED, camera, jpegs, number_in, numbered, packets_of, played, send_parts, write_video


def read_frames(name, *arguments, **options):
    return files.read_frames(Source.of(name), *arguments, **options)


def read_live(name, **options):
    return live.read_live(Source.of(name), **options)


def until_the_fault(path):
    frames = []
    with pytest.raises(InputError, match=rf"video .*{path.name}"):
        frames.extend(read_frames(str(path)))
    assert all(frame.number == number_in(frame.image) for frame in frames)
    return [frame.number for frame in frames]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "mov"])
def test_frames_have_their_place_and_time(tmp_path, suffix):
    path = str(write_video(tmp_path / f"a:b %d.{suffix}", 12))
    for stride, first, numbers in ((1, 0, range(12)), (5, 0, [0, 5, 10]), (3, 4, [6, 9])):
        found = [(frame.number, number_in(frame.image), frame.time) for frame in read_frames(path, stride, first)]
        assert found == [(number, number, pytest.approx(number / 10)) for number in numbers]


def test_decoding_has_a_thread_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(files.FrameConverter, "__call__", lambda *_: files.Frame(0, 0, threading.current_thread()))
    (thread,) = {frame.image for frame in read_frames(str(write_video(tmp_path / "a.mp4", 3)))}
    assert thread is not threading.current_thread()
    assert not thread.is_alive()


def test_a_variable_rate(tmp_path):
    path = write_video(tmp_path / "a.mp4", 5, times=[500, 540, 560, 1500, 1533])
    assert [frame.time for frame in read_frames(str(path))] == pytest.approx([0, 0.04, 0.06, 1, 1.033])


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
def test_a_phones_rotation(tmp_path, degrees, mirrored):
    """FFmpeg's convention: turn anticlockwise, then mirror."""
    path = write_video(tmp_path / "a.mp4", [numbered(5)], prepare=lambda s: s.set_display_rotation(degrees, mirrored))
    (frame,) = read_frames(str(path))
    expected = np.rot90(np.asarray(numbered(5), float), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(np.asarray(frame.image) - expected).mean() < 6


@pytest.mark.parametrize(
    ("pixels", "colours"),
    [("yuv420p", None), ("yuv420p", (1, 1)), ("yuv420p", (1, 2)), ("yuv420p10le", (1, 1)), ("yuv444p10le", (1, 2))],
)
def test_colours_at_any_depth_and_range(tmp_path, pixels, colours):
    (frame,) = read_frames(str(write_video(tmp_path / "a.mp4", [numbered(1)], pixels=pixels, colours=colours, qp="4")))
    points = [frame.image.getpixel(point) for point in ((6, 6), (50, 10), (4, 60), (50, 60))]
    np.testing.assert_allclose(points, [RED, [128] * 3, [255] * 3, [0] * 3], atol=4)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("into_the_frame", [0, 5])
def test_a_cut_off_file_gives_its_good_frames(tmp_path, suffix, into_the_frame):
    path = write_video(tmp_path / f"a.{suffix}", 20, bf="0")
    path.write_bytes(path.read_bytes()[: packets_of(path)[12][0] + into_the_frame])
    assert until_the_fault(path) == list(range(12))


@pytest.mark.parametrize("b_frames", ["0", "2"])
def test_frames_after_damage_keep_their_numbers(tmp_path, b_frames):
    path = write_video(tmp_path / "a.mp4", 20, bf=b_frames)
    (start, size), data = packets_of(path)[6], path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * size + data[start + size :])
    numbers = until_the_fault(path)
    assert {*range(6), *range(10, 20)} <= set(numbers)
    assert len(numbers) < 20


@pytest.mark.parametrize("content", [b"", b"Not a video", None])
def test_what_is_no_video(tmp_path, content):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mp4.*Check"):
        list(read_frames(str(tmp_path / "a.mp4")))


def test_a_written_file_keeps_pace_and_colours_and_suits_browsers(tmp_path):
    times = [0, 0.3, 0.35, 1.35]
    with contextlib.closing(VideoWriter(path := tmp_path / "a.mp4")) as writer:
        for number, when in enumerate(times):
            writer.add(numbered(number, (97, 65)), when)
    assert [(when, number_in(image)) for when, image in played(path)] == list(zip(times, range(4), strict=True))
    np.testing.assert_allclose(played(path)[0][1].getpixel((6, 6)), RED, atol=6)
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 98, 66)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_a_slow_reader_gets_new_frames_and_a_count_of_the_dropped():
    with camera() as (url, sent), contextlib.closing(read_live(url)) as frames:
        taken = [next(frames)]
        goal = len(sent) + 30
        while len(sent) < goal:
            time.sleep(0.01)
        while taken[-1].number < goal - 1:
            taken.append(next(frames))
    assert len(taken) < 20
    assert all(frame.number % 256 == number_in(frame.image) for frame in taken)
    assert len(taken) + sum(frame.dropped for frame in taken) == taken[-1].number + 1


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_stream_that_is_joined_between_key_frames_starts_at_the_next(tmp_path, codec):
    options = {"tune": "zerolatency", "x265-params": "log-level=none:scenecut=0"}
    path = write_video(tmp_path / "a.ts", 20, codec=codec, **options)
    path.write_bytes(path.read_bytes()[packets_of(path)[2][0] :])
    frames = list(read_live(str(path)))
    assert number_in(frames[-1].image) == 19
    assert [number_in(frame.image) for frame in frames] == [5 + frame.number for frame in frames]


def test_a_stream_that_breaks_is_connected_again_and_at_last_given_up(monkeypatch):
    monkeypatch.setattr(live, "RECONNECT_SECONDS", 1.5)
    frames = []
    with (
        camera("me:s3cr@t", per_connection=8, connections=2) as (url, _),
        pytest.warns(UserWarning, match="connected again") as caught,
        pytest.raises(InputError, match="did not come back") as error,
    ):
        frames.extend(itertools.islice(read_live(url), 100))
    assert number_in(frames[-1].image) == frames[-1].number == 15
    assert "s3cr" not in f"{error.value} {caught[0].message}"


@pytest.mark.parametrize("codec", ["mpeg4", "mpeg2video", "libx264"])
def test_an_avi_file_with_b_frames_has_its_true_times(tmp_path, codec):
    fixed_pattern = {"x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {"sc_threshold": "1000000000"}
    path = write_video(tmp_path / "a.avi", 20, codec=codec, bf="2", **fixed_pattern)
    with av.open(str(path)) as container:
        assert av.video.frame.PictureType.B in {frame.pict_type for frame in container.decode()}
    found = [(number_in(frame.image), frame.time) for frame in read_frames(path)]
    assert found == [(number, pytest.approx(number / 10)) for number in range(20)]
    assert len(list(read_frames(path, duration=1))) == 10


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
@pytest.mark.parametrize("first_start", [0, 36_000])
def test_joined_recordings_lose_no_frame(tmp_path, codec, first_start):
    data = b""
    for numbers, start in ((range(13), first_start), (range(13, 24), 0)):
        frames = list(map(numbered, numbers))
        data += write_video(tmp_path / "part.ts", frames, start=start, codec=codec).read_bytes()
    (tmp_path / "a.ts").write_bytes(data)
    frames = list(read_frames(tmp_path / "a.ts"))
    assert [(frame.number, number_in(frame.image)) for frame in frames] == [(number, number) for number in range(24)]
    assert frames[-1].time == pytest.approx(2.3, abs=0.11)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_packets_that_are_really_lost_are_still_noticed(tmp_path, codec):
    noise = np.random.default_rng(0).integers(256, size=(20, 16, 80, 3), dtype=np.uint8)
    frames = [numbered(number) for number in range(20)]
    for frame, patch in zip(frames, noise, strict=True):
        frame.paste(Image.fromarray(patch), (16, 0))
    path = write_video(tmp_path / "a.ts", frames, codec=codec, tune="zerolatency", qp="10", g="10")
    start, data = packets_of(path)[3][0] + 2 * 188, path.read_bytes()
    path.write_bytes(data[:start] + data[start + 188 :])
    numbers = until_the_fault(path)
    assert (3 in numbers, numbers[-10:]) == (False, list(range(10, 20)))


def test_a_gap_in_a_recording_stays(tmp_path):
    path = write_video(tmp_path / "a.ts", 4, times=[0, 100, 15_000, 15_100], bf="0")
    assert [frame.time for frame in read_frames(path)] == [0, 0.1, 15, 15.1]


def write_hdr(path, signal, transfer):
    def prepare(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, hdr.BT2020

    return write_video(path, [signal], pixels="yuv444p10le", colours=(9, 1), prepare=prepare, qp="0")


@pytest.mark.parametrize(("transfer", "levels"), [(hdr.HLG, (0, 0.38, 0.75, 1)), (hdr.PQ, (0, 0.38, 0.58, 0.75))])
def test_hdr_has_ordinary_greys_and_keeps_its_highlights(tmp_path, transfer, levels):
    """The levels are BT.2408's for black, a grey card of 26 nits, white paper of 203, and a highlight of 1000."""
    signal = np.repeat(np.round(255 * np.array(levels)).astype(np.uint8), 16)[None].repeat(16, 0)
    (frame,) = read_frames(write_hdr(tmp_path / "a.mp4", Image.fromarray(signal).convert("RGB"), transfer))
    black, grey, white, highlight = np.asarray(frame.image, int)[8, 8::16, 1]
    assert (black, grey) == (0, pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=3))
    assert 225 < white < highlight - 10


@pytest.mark.skipif(av.__version__.startswith("17."), reason="PyAV 17 ignores dst_color_trc, so it has no answer")
@pytest.mark.parametrize("transfer", [hdr.HLG, hdr.PQ])
def test_hdr_has_the_colours_that_ffmpeg_gives_below_the_highlights(tmp_path, transfer):
    path = write_hdr(tmp_path / "a.mp4", photo().point(lambda level: 80 + level // 6), transfer)
    with av.open(str(path)) as container:
        decoded = next(container.decode())
    expected = decoded.reformat(format="rgb24", dst_color_trc=1, dst_color_primaries=1).to_ndarray().astype(float)
    (frame,) = read_frames(path)

    def colour_error(pixels):
        difference = np.asarray(pixels) - expected
        return np.abs(difference - difference.mean(2, keepdims=True)).mean()

    assert np.abs(np.asarray(frame.image) - expected).mean() < 8
    assert colour_error(frame.image) < colour_error(decoded.to_image()) / 2


def test_a_file_whose_server_hangs_up_is_read_to_its_end(tmp_path):
    data = write_video(tmp_path / "a.mp4", 60).read_bytes()

    def hanging_up_once(request):
        start = int(request.headers["Range"].removeprefix("bytes=").partition("-")[0])
        body = data[start:] if start else data[: len(data) * 2 // 3]
        send(
            request,
            body,
            206,
            Content_Length=len(data) - start,
            Content_Range=f"bytes {start}-{len(data) - 1}/{len(data)}",
        )

    with answering(hanging_up_once) as server:
        assert [number_in(frame.image) for frame in read_frames(f"{server.url}/a.mp4")] == list(range(60))
    assert len(server.requests) > 1


def test_leaving_a_file_does_not_wait_for_its_server(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "TIMEOUT_SECONDS", 600)
    data = write_video(tmp_path / "a.mp4", 60, bf="0").read_bytes()
    has_hung_up = threading.Event()

    def stalling(request):
        send(request, data[: packets_of(tmp_path / "a.mp4")[40][0]], Content_Length=len(data))
        request.server.is_stopped.wait(60)
        has_hung_up.set()

    with answering(stalling) as server:
        with contextlib.closing(read_frames(f"{server.url}/a.mp4")) as frames:
            assert len(list(itertools.islice(frames, 40))) == 40
        assert not has_hung_up.is_set()


def then_rubbish(request):
    send_parts(request, itertools.chain(jpegs(25), itertools.repeat(b"no picture" * 50, 6000)))


def then_silence(request):
    send_parts(request, jpegs(25))
    request.server.is_stopped.wait(60)


def then_refusals(request):
    if len(request.server.requests) == 1:
        send_parts(request, jpegs(25))
    else:
        send(request, status=503)


@pytest.mark.parametrize("answer", [then_rubbish, then_silence, then_refusals])
def test_a_streams_limits_hold_whatever_its_server_does(answer, monkeypatch):
    with answering(answer) as server, pytest.warns(UserWarning, match="gave no frame in its last"):
        frames = list(read_live(f"{server.url}/a.mjpg", duration=3.5))
    assert number_in(frames[-1].image) >= 23
    monkeypatch.setattr(live, "RECONNECT_SECONDS", 1)
    with answering(answer) as server, pytest.raises(InputError, match="did not come back within 1 s"):
        list(read_live(f"{server.url}/a.mjpg"))


def test_a_file_that_sends_rubbish_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(files, "BARREN_SECONDS", 1)
    with answering(then_rubbish) as server, pytest.raises(InputError, match="sent no frame for 1 s"):
        list(read_frames(f"{server.url}/a.mp4", duration=50))


def test_a_stream_that_never_has_a_picture_is_given_up(monkeypatch):
    monkeypatch.setattr(live, "FIRST_FRAME_SECONDS", 0.5)
    rubbish = itertools.repeat(b"no picture" * 50, 6000)
    with answering(lambda request: send_parts(request, rubbish)) as server, pytest.raises(InputError, match="No frame"):
        list(read_live(f"{server.url}/a.mjpg"))


def test_a_macs_camera_is_asked_for_a_rate_that_it_has_and_waited_for(tmp_path, monkeypatch):
    real, asked = av.open(str(write_video(tmp_path / "a.mp4", 9))), []
    packets = real.demux()

    class Camera(contextlib.nullcontext):
        streams, format, duration = real.streams, real.format, real.duration

        def demux(self):
            for packet in packets:
                yield packet
                raise av.BlockingIOError(35, "Resource temporarily unavailable")

    monkeypatch.setattr(opening, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(av, "open", lambda **arguments: asked.append(arguments) or Camera())
    assert number_in(list(read_live("camera:0"))[-1].image) == 8
    assert [(one["format"], one["options"]) for one in asked] == [("avfoundation", {"framerate": "30"})]


def test_a_protocol_that_pyav_lacks_is_named(monkeypatch):
    def lacking(**_):
        raise av.ProtocolNotFoundError(1, "Protocol not found")

    monkeypatch.setattr(av, "open", lacking)
    with pytest.raises(InputError, match="This build of PyAV has no srt"):
        list(read_live("srt://127.0.0.1:9"))
