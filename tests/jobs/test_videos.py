import csv
import io
import shutil
from pathlib import Path

import pytest

from accel_detr import Detector
from accel_detr.errors import InputError
from accel_detr.jobs.outputs import Outputs
from tests.support.photos import contents, records
from tests.support.videos import camera, number_in, numbered, packets_of, played, write_video


@pytest.fixture
def clip(detect):
    return write_video(Path("photos/clip.mp4"), 9)


@pytest.fixture
def interrupt(monkeypatch):
    """A function that presses Ctrl-C once, when a frame at or past this one is to be written."""

    def at(frame):
        add, pressed = Outputs.add, []

        def interrupted(self, record, *rest):
            if record.get("frame", -1) >= frame and not pressed:
                pressed.append(record)
                raise KeyboardInterrupt
            add(self, record, *rest)

        monkeypatch.setattr(Outputs, "add", interrupted)

    return at


def test_rows_are_those_of_the_frames_as_photos(detect, clip, checkpoint):
    code, _, log = detect(clip, "--stride", 4, "--batch-size", 2, "-o", "out.csv")
    rows = records("out.csv.jsonl")
    assert (code, "Frames: 3." in log) == (0, True)
    assert [(row["image"], row["frame"], row["time"]) for row in rows] == [(str(clip), n, n / 10) for n in (0, 4, 8)]
    detector = Detector.from_pretrained(checkpoint, threshold=0)
    for row, (_, image) in zip(rows, played(clip)[::4], strict=True):
        assert [one["score"] for one in row["detections"]] == pytest.approx(detector(image).scores, abs=1e-4)
    with open("out.csv", encoding="utf-8-sig") as file:
        assert {row["frame"] for row in csv.DictReader(file)} == {"0", "4", "8"}


def test_a_folders_videos_are_taken_only_if_asked_for(detect, clip):
    detect("photos", "-o", "without.jsonl")
    detect("photos", "-o", "with.jsonl", "--videos")
    assert len(records("without.jsonl")) == 7
    assert records("with.jsonl")[:7] == records("without.jsonl")
    assert [row["frame"] for row in records("with.jsonl")[7:]] == list(range(9))
    assert "pass --videos" in detect("photos", "--track")[2]


def test_a_saved_video_has_boxes_and_the_sources_pace(detect, clip):
    assert detect(clip, "--stride", 2, "--save-video", "out.mp4", "--classes", "cat", "--threshold", 1)[0] == 0
    plain = played("out.mp4")
    assert [(when, number_in(image)) for when, image in plain] == [(n / 10, n) for n in range(0, 9, 2)]
    assert "out.mp4 exists" in detect(clip, "--save-video", "out.mp4")[2]
    assert detect(clip, "--save-video", "out.mp4", "--overwrite")[0] == 0
    assert played("out.mp4")[0][1] != plain[0][1]
    before = clip.read_bytes()
    assert "is one of the inputs" in detect(clip, "--save-video", clip, "--overwrite")[2]
    assert clip.read_bytes() == before


def test_resuming_goes_on_within_a_video(detect, clip, interrupt, monkeypatch):
    flags = ["photos", "--videos", "--stride", 2, "--save-crops", "crops", "--save-video"]
    assert detect(*flags, "whole", "-o", "whole.jsonl")[0] == 0
    shutil.move("crops", "all crops")
    interrupt(6)
    assert detect(*flags, "parts", "-o", "out.jsonl")[0] == 130
    assert (records("out.jsonl")[-1]["frame"], contents(Path("parts"))) == (4, {})
    start, seen = Detector._start, []
    monkeypatch.setattr(Detector, "_start", lambda self, batch, query: seen.extend(batch) or start(self, batch, query))
    for _ in range(2):
        assert detect(*flags, "parts", "-o", "out.jsonl", "--resume")[0] == 0
        assert (len(seen), records("out.jsonl")) == (2, records("whole.jsonl"))
    assert [when for when, _ in played("parts/clip.mp4.boxes.mp4")] == [0, 0.2, 0.4, 0.6, 0.8]
    assert len(contents(Path("crops"))) == len(contents(Path("all crops"))) > 12
    assert "--stride" in detect("photos", "--videos", *flags[4:], "parts", "-o", "out.jsonl", "--resume")[2]


def test_a_video_that_has_changed_is_done_again(detect, clip):
    detect(clip, "-o", "out.jsonl")
    write_video(clip, 3)
    assert detect(clip, "-o", "out.jsonl", "--resume")[0] == 0
    assert [row["frame"] for row in records("out.jsonl")] == [0, 1, 2]


def test_a_cut_off_file_has_one_error_row_and_the_rest_go_on(detect):
    clip = write_video(Path("cut.mp4"), 9, bf="0")
    clip.write_bytes(clip.read_bytes()[: packets_of(clip)[4][0] + 3])
    for flags in ([], ["--resume"]):
        assert detect(clip, "photos/000.png", "-o", "out.jsonl", "--save-video", "out.mp4", *flags)[0] == 3
        rows = records("out.jsonl")
        assert [(row.get("frame"), "error" in row) for row in rows] == [
            *((number, False) for number in range(4)),
            (None, True),
            (None, False),
        ]
    assert len(played("out.mp4")) == 4


def test_track_ids_start_afresh_for_each_video_and_are_not_reused(detect, interrupt):
    for name in "ab":
        write_video(Path(f"{name}.mp4"), [numbered(0)] * 8)
    interrupt(4)
    assert detect("a.mp4", "b.mp4", "--track", "-o", "out.jsonl")[0] == 130
    code, _, log = detect("a.mp4", "b.mp4", "--track", "-o", "out.jsonl", "--resume")
    rows = records("out.jsonl")
    before, after, other = (
        {one["track_id"] for row in part for one in row["detections"]} - {None}
        for part in (rows[:4], rows[4:8], rows[8:])
    )
    assert (code, min(before), min(other), min(after)) == (0, 1, 1, max(before) + 1)
    counts = log.partition("Tracks: ")[2].partition(".\n")[0].split(", ")
    assert sum(int(count.split()[-1]) for count in counts) == len(before) + len(after) + len(other)


def test_a_stream_ends_with_ctrl_c_and_its_password_goes_nowhere(detect, interrupt, tmp_path):
    interrupt(40)
    with camera("me:s3cret") as (url, _):
        flags = ["-o", "out/a.csv", "--save-video", "out/films", "--save-images", "out/pictures"]
        code, *printed = detect(url, *flags)
        rows = records("out/a.csv.jsonl")
        assert detect(url, *flags, "--resume", "--duration", 5)[0] == 1
        wrong = detect(url.replace("me:", "you:"))
    assert (code, wrong[0]) == (0, 3)
    assert "Check its address and its login" in wrong[1]
    assert len(rows) + (dropped := sum(row.get("dropped", 0) for row in rows)) == rows[-1]["frame"] + 1
    assert (f"Dropped to keep up: {dropped}." in printed[1]) == bool(dropped)
    assert len(played(next(Path("out/films").iterdir()))) >= len(rows)
    written = [str(path).encode() + path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert not any(b"s3cret" in data for data in [*written, *(text.encode() for text in (*printed, *wrong[1:]))])


def test_a_stream_without_a_telling_name_needs_a_flag(detect):
    with camera() as (url, _):
        url = url.replace("video.mjpg", "feed")
        assert "Pass --live" in detect(url)[1]
        code, output, _ = detect(url, "--live", "--duration", 0.2)
    assert (code, "at 0.00 s" in output) == (0, True)


def test_in_python_a_video_gives_an_iterator(clip, checkpoint):
    detector = Detector.from_pretrained(checkpoint)
    results = detector(clip, stride=3, duration=0.5)
    assert iter(results) is results
    assert [(result.frame, number_in(result.source)) for result in results] == [(0, 0), (3, 3)]
    assert [result.frame for result in detector("photos", videos=True, stride=8)] == [None] * 7 + [0, 8]


@pytest.mark.parametrize("flag", ["--save-video", "--save-crops"])
def test_a_resumed_run_keeps_to_its_own_places(detect, clip, interrupt, flag):
    interrupt(4)
    assert detect(clip, flag, "first.mp4", "-o", "out.jsonl")[0] == 130
    Path("holiday.mp4").write_text("mine")
    code, _, log = detect(clip, flag, "holiday.mp4", "-o", "out.jsonl", "--resume")
    assert (code, f"was begun with {flag}" in log, Path("holiday.mp4").read_text()) == (1, True, "mine")


def test_no_frames_picture_is_replaced_unasked(detect, clip):
    Path("seen").mkdir()
    (mine := Path("seen/clip.mp4.000003.boxes.jpg")).write_text("mine")
    assert "000003.boxes.jpg exists" in detect(clip, "--save-images", "seen")[2]
    assert mine.read_text() == "mine"


def test_motion_jpeg_is_a_video(detect):
    with open("a.mjpeg", "wb") as file:
        for number in range(3):
            numbered(number).save(encoded := io.BytesIO(), "JPEG")
            file.write(encoded.getvalue())
    assert "Frames: 3." in detect("a.mjpeg")[2]


def test_tracking_is_never_left_off_in_silence(clip, checkpoint):
    detector = Detector.from_pretrained(checkpoint)
    for source in ("photos", "photos/000.png", iter([numbered(0)])):
        with pytest.raises(InputError, match="track needs a video"):
            list(detector(source, track=True))
    assert list(detector("photos", videos=True, track=True))[-1].track_ids is not None
