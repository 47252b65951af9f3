import contextlib
import itertools
import threading
import time

import av
import numpy as np
import pytest

from accel_detr.data.video import files, live
from accel_detr.data.video.encoding import VideoWriter
from accel_detr.data.video.files import read_frames
from accel_detr.data.video.live import read_live
from accel_detr.data.video.names import addressed
from accel_detr.errors import InputError
from tests.support.videos import RED, camera, number_in, numbered, packets_of, played, write_video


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
    monkeypatch.setattr(files, "picture_of", lambda frame: threading.current_thread())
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
        camera("me:s3cr@t/#", per_connection=8, connections=2) as (url, _),
        pytest.warns(UserWarning, match="connected again") as caught,
        pytest.raises(InputError, match="did not come back") as error,
    ):
        frames.extend(itertools.islice(read_live(addressed(url)), 100))
    assert number_in(frames[-1].image) == frames[-1].number == 15
    assert "s3cr" not in f"{error.value} {caught[0].message}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://admin:p@ss/w#rd@cam:554/a", "rtsp://cam:554/a"),
        ("rtsp://admin:1234/5@cam/a", "rtsp://cam/a"),
        ("rtsp://cam/user=admin&password=x&channel=1", "rtsp://cam/user=***&password=***&channel=1"),
        ("http://cam/v.mjpg?id=2&access_token=x", "http://cam/v.mjpg?id=2&access_token=***"),
        ("https://me:x@host/a.jpg", "https://host/a.jpg"),
        ("https://host:8080/@me/a@2x.jpg?key=1", "https://host:8080/@me/a@2x.jpg?key=1"),
    ],
)
def test_an_address_reads_without_its_secrets(url, shown):
    assert (addressed(url), addressed(url).whole) == (shown, url)
