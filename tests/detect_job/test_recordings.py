"""A stream cannot be read again, so its recording survives every kind of stop."""

import contextlib
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from accel_detr.media.video.encoding import Recorder, VideoWriter
from tests.support.commands import ACCEL_DETR, files_limited_to
from tests.support.photos import records
from tests.support.videos import camera, number_in, numbered, played

RECORDING = ["-o", "out.csv", "--save-video", "v.mp4"]


def assert_has_every_rows_frame(but_for_seconds=0):
    whole_lines = Path("out.csv.jsonl").read_text().split("\n")[:-1]
    rows, times = list(map(json.loads, whole_lines)), [when for when, _ in played("v.mp4")]
    expected = [row["time"] for row in rows if row["time"] <= rows[-1]["time"] - but_for_seconds]
    assert expected
    assert times[: len(expected)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("rate", [0.8, 5, 30])
def test_a_recording_plays_at_every_moment(tmp_path, rate):
    path = tmp_path / "a.mp4"
    with contextlib.closing(Recorder(path)) as recorder:
        for number in range(70):
            recorder.add(numbered(number), number / rate)
            if number / rate >= 1 and number % 7 == 1:
                frames = played(path)
                assert [number_in(image) for _, image in frames] == list(range(len(frames)))
                assert frames[-1][0] > number / rate - 1.3
    assert [when for when, _ in played(path)] == pytest.approx([number / rate for number in range(70)])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_stream_normally_and_a_second_one_loses_nothing(detect, interrupt, monkeypatch, number):
    interrupt(30, lambda: signal.raise_signal(number))
    close = VideoWriter.close
    monkeypatch.setattr(VideoWriter, "close", lambda self: (signal.raise_signal(number), close(self)))
    with camera() as (url, _):
        code, _, log = detect(url, *RECORDING)
    assert (code, "Wrote out.csv and v.mp4." in log) == (0, True)
    assert len(played("v.mp4")) == len(records("out.csv.jsonl"))
    assert_has_every_rows_frame()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_ends_any_run_as_ctrl_c_does(detect, clip, interrupt, number, code):
    interrupt(4, lambda: signal.raise_signal(number))
    stopped = detect(clip, *RECORDING)
    assert (stopped[0], "--resume finishes the run" in stopped[2], list(Path().glob(".*.tmp"))) == (code, True, [])
    assert detect(clip, *RECORDING, "--resume")[0] == 0
    assert (len(played("v.mp4")), signal.getsignal(number)) == (9, signal.SIG_DFL)


def test_a_signal_that_is_ignored_as_under_nohup_stays_so(detect, clip, interrupt):
    interrupt(4, lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "Frames: 9." in detect(clip)[2]
    finally:
        signal.signal(signal.SIGHUP, before)


def test_ending_a_stream_ends_the_run_with_its_files_complete(detect, interrupt):
    interrupt(10, lambda: signal.raise_signal(signal.SIGTERM))
    with camera() as (url, _):
        assert detect(url, "photos", *RECORDING)[0] == 143
    assert (url.rpartition("/")[0] in Path("out.csv").read_text(), "photos" in Path("out.csv").read_text()) == (
        True,
        False,
    )


def test_after_ctrl_c_the_sources_behind_a_stream_get_their_turn(detect, interrupt):
    interrupt(10, lambda: signal.raise_signal(signal.SIGINT))
    with camera() as (url, _):
        assert "Images: 7." in detect(url, "photos", *RECORDING)[2]


@pytest.mark.parametrize("saver", [("--save-video", "v.mp4"), ("--save-images", "seen")])
def test_resume_with_a_new_output_replaces_nothing_of_another_days_run(detect, saver):
    with camera() as (url, _):
        codes = [
            detect(url, "-o", name, *saver, "--duration", 0.2, "--resume")[0] for name in ("mon.jsonl", "tue.jsonl")
        ]
    assert codes == [0, 1]


def test_a_full_disk_keeps_the_recording(detect):
    with camera() as (url, _), files_limited_to(30_000):
        code, _, log = detect(url, *RECORDING, "--threshold", 1, "--duration", 60)
    assert (code, "Cannot write" in log) == (1, True)
    assert_has_every_rows_frame(but_for_seconds=0.6)


def test_a_recording_that_fills_the_disk_ends_with_a_whole_fragment(tmp_path):
    recorder = Recorder(path := tmp_path / "a.mp4")
    with files_limited_to(5000), contextlib.closing(recorder), pytest.raises(OSError, match="too large"):
        [recorder.add(numbered(number), number / 10) for number in range(250)]
    numbers = [number_in(image) for _, image in played(path)]
    assert numbers == list(range(len(numbers)))
    assert (len(numbers) % 5, path.stat().st_size in range(3000, 5000)) == (0, True)


def test_another_savers_failure_keeps_the_recording(detect, interrupt):
    interrupt(30, lambda: (shutil.rmtree("crops"), Path("crops").touch()))
    with camera() as (url, _):
        assert detect(url, *RECORDING, "--save-crops", "crops")[0] == 1
    assert_has_every_rows_frame()


@pytest.mark.slow
def test_a_killed_run_keeps_its_recording_and_goes_on_in_another(detect, checkpoint, interrupt):
    journal = Path("out.csv.jsonl")
    with camera() as (url, _):
        command = [
            *ACCEL_DETR,
            "detect",
            url,
            *RECORDING,
            "--model",
            checkpoint,
            "--threshold",
            "0",
            "--duration",
            "100",
        ]
        with subprocess.Popen(command) as process:
            while process.poll() is None and not (journal.exists() and b'"time": 3.' in journal.read_bytes()):
                time.sleep(0.02)
            process.kill()
        journal.write_bytes(journal.read_bytes().rpartition(b"\n")[0] + b"\n")
        assert_has_every_rows_frame(but_for_seconds=2)
        first, earlier = Path("v.mp4").read_bytes(), records(journal)
        interrupt(earlier[-1]["frame"] + 10, lambda: signal.raise_signal(signal.SIGINT))
        code, _, log = detect(url, *RECORDING, "--duration", 100, "--resume")
    assert (code, "Wrote out.csv and v.2.boxes.mp4." in log, Path("v.mp4").read_bytes()) == (0, True, first)
    assert len(played("v.2.boxes.mp4")) == len(records(journal)) - len(earlier)
