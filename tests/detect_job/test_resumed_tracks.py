"""A resumed video has the tracks of an unbroken run."""

from pathlib import Path

import pytest

from accel_detr.detect_job.tracker_log import TrackerLog
from tests.support.photos import records
from tests.support.scenes import SCENE, scripted
from tests.support.videos import number_in, played, write_video

FLAGS = ["a.mp4", "b.mp4", "--track", "--threshold", 0.5, "--classes", "cat", "--save-video"]


@pytest.fixture
def given(detect, monkeypatch):
    """The frames that the model gets after an unbroken run."""
    numbers = scripted(monkeypatch)
    write_video(Path("a.mp4"), len(SCENE))
    write_video(Path("b.mp4"), 3)
    assert "Tracks: cat 3." in detect(*FLAGS, "whole", "-o", "whole.jsonl")[2]
    numbers.clear()
    return numbers


def assert_is_completed(detect):
    code, _, log = detect(*FLAGS, "films", "-o", "out.jsonl", "--resume")
    assert (code, "Tracks: cat 3." in log) == (0, True)
    assert Path("out.jsonl").read_text() == Path("whole.jsonl").read_text()
    assert len(played("films/a.mp4.boxes.mp4")) == len(SCENE)
    assert not list(Path().glob(".*.tracking"))


def test_ids_start_afresh_for_each_video_and_pictures_are_the_rows_own(given, detect):
    ids = [(row["image"], found["track_id"]) for row in records("whole.jsonl") for found in row["detections"]]
    assert {pair for pair in ids if pair[1]} == {("a.mp4", 1), ("a.mp4", 2), ("b.mp4", 1)}
    detect(*FLAGS, "plain", "--classes", "猫")
    assert [number_in(image) for _, image in played("plain/a.mp4.boxes.mp4")] == list(range(len(SCENE)))


@pytest.mark.parametrize("frame", [0, 9, 20, 33])
def test_no_frame_goes_through_the_model_twice(given, detect, interrupt, frame):
    interrupt(frame)
    assert detect(*FLAGS, "films", "-o", "out.jsonl")[0] == 130
    assert_is_completed(detect)
    assert given == [*range(len(SCENE)), 0, 1, 2]


def test_a_stop_while_rows_wait_for_their_classes(given, detect, monkeypatch):
    append = TrackerLog.append

    def interrupted(self, result):
        append(self, result)
        if len(given) == 15:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrackerLog, "append", interrupted)
    assert detect(*FLAGS, "films", "-o", "out.jsonl")[0] == 130
    assert_is_completed(detect)
    assert given == [*range(len(SCENE)), 0, 1, 2]


@pytest.mark.parametrize(("kept", "zeros"), [(0, 0), (500, 0), (777, 0), (600, 4096)])
def test_what_the_log_lacks_is_found_again(given, detect, interrupt, kept, zeros):
    interrupt(20)
    detect(*FLAGS, "films", "-o", "out.jsonl")
    (log,) = Path().glob(".*.tracking")
    log.write_bytes(log.read_bytes()[:kept] + bytes(zeros))
    assert_is_completed(detect)


def test_a_changed_video_does_not_get_the_old_ones_boxes(given, detect, interrupt):
    interrupt(0)
    detect(*FLAGS, "films", "-o", "out.jsonl")
    write_video(Path("a.mp4"), 5)
    assert detect(*FLAGS, "films", "-o", "out.jsonl", "--resume")[0] == 0
    assert (len(records("out.jsonl")), list(Path().glob(".*.tracking"))) == (5 + 3, [])
