"""What `detect` saves beside its rows belongs to those rows, and `--resume` knows it for its own."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from accel_detr.detect_job.save_crops import class_folders
from accel_detr.detection.tracking import Tracker
from accel_detr.runs import files
from tests.support.photos import contents, photo, records
from tests.support.videos import played, write_video


def boxes_in(journal):
    return sum(len(row.get("detections", ())) for row in records(journal))


def test_two_writers_never_share_a_scratch_file(tmp_path):
    targets = [tmp_path / f"{'survey_' * 35}{number}.png" for number in range(2)]
    with files.replacing(targets[0]) as first, files.replacing(targets[1]) as second:
        first.write_text("0")
        second.write_text("1")
    assert [(path, path.read_text()) for path in sorted(tmp_path.iterdir())] == list(zip(targets, "01", strict=True))


@pytest.mark.parametrize("start", ["survey_" * 15, "猫" * 79, "x" * 249])
def test_each_saved_file_holds_its_own_photo_however_long_the_names_are(detect, start):
    os.mkdir("long")
    for number in range(12):
        photo(64 + number, 64).save(f"long/{start}{number:02}.png")
    assert (
        detect("long", "-o", f"{'猫' * 80}.jsonl", "--save-images", "seen", "--save-crops", "c", "--workers", 4)[0] == 0
    )
    assert sorted(Image.open(path).width for path in contents(Path("seen"))) == list(range(64, 76))
    assert len(contents(Path("c"))) == boxes_in(f"{'猫' * 80}.jsonl")


def test_each_class_has_a_folder_of_its_own():
    names = [
        "केला",
        "किला",
        "🍎",
        "🍌",
        "potted plant",
        "C#",
        "C*",
        "a/b",
        "a_b",
        "Cat",
        "cat",
        "..",
        "NUL",
        "N/A",
        "N/A",
    ]
    assert list(class_folders(dict(enumerate(names))).values()) == [
        *(
            "केला",
            "किला",
            "🍎",
            "🍌",
            "potted_plant",
            "C_#5",
            "C_#6",
            "a_b#7",
            "a_b#8",
            "Cat#9",
            "cat#10",
            "_",
            "_NUL",
            "N_A",
        )
    ]


@pytest.mark.parametrize(
    "saver", [("--save-video", "v.mp4"), ("--save-video", "v"), ("--save-crops", "c"), ("--save-dataset", "d")]
)
def test_two_runs_cannot_save_to_one_place(detect, clip, interrupt, saver):
    others = []
    interrupt(0, lambda: others.append(detect(clip, "-o", "other.jsonl", *saver, "--overwrite")))
    assert detect(clip, "-o", "out.jsonl", *saver)[0] == 0
    assert (others[0][0], f"Another run is writing {saver[1]}." in others[0][2]) == (1, True)


def test_one_folder_may_take_pictures_crops_and_videos(detect, clip):
    flags = [word for kind in ("images", "crops", "video") for word in (f"--save-{kind}", "all")]
    assert detect(clip, *flags)[0] == 0


def test_a_run_that_overwrites_videos_can_be_resumed(detect, clip, interrupt):
    write_video(Path("photos/other.mp4"), 5)
    flags = ["photos/*.mp4", "-o", "out.jsonl", "--save-video", "films"]
    detect(*flags, "--stride", 2)
    interrupt(3)
    assert detect(*flags, "--overwrite")[0] == 130
    assert detect(*flags, "--resume")[0] == 0
    assert [len(played(path)) for path in sorted(contents(Path("films")))] == [9, 5]


def test_a_stop_before_anything_is_overwritten_does_not_advise_resuming(detect, interrupt):
    detect("photos", "-o", "out.jsonl")
    interrupt(0)
    assert "so out.jsonl is as it was" in detect("photos", "-o", "out.jsonl", "--overwrite", "--size", 96)[2]


@pytest.mark.parametrize("source", ["photos", "photos/clip.mp4"])
def test_a_run_that_was_stopped_before_its_first_row_owns_what_it_has_saved(detect, clip, interrupt, source):
    flags = [source, "-o", "out.csv", "--save-crops", "c", "--save-images", "seen"]
    interrupt(0)
    assert (detect(*flags)[0], records("out.csv.jsonl"), bool(contents(Path("c")))) == (130, [], True)
    assert detect(*flags, "--resume")[0] == 0
    assert len(contents(Path("c"))) == boxes_in("out.csv.jsonl")


@pytest.mark.parametrize("change", ["replaced", "lines deleted"])
def test_a_video_that_is_done_again_replaces_all_of_its_files(detect, clip, change):
    flags = [clip, "-o", "out.jsonl", "--save-video", "v.mp4", "--save-crops", "c", "--save-images", "seen"]
    detect(*flags)
    write_video(clip, 4)
    if change == "lines deleted":
        Path("out.jsonl").write_text("")
    assert detect(*flags, "--resume")[0] == 0
    assert len(played("v.mp4")) == len(records("out.jsonl")) == len(contents(Path("seen"))) == 4
    assert len(contents(Path("c"))) == boxes_in("out.jsonl")


def test_a_video_of_someone_elses_is_never_taken_for_the_runs_own(detect, clip, interrupt):
    flags = [clip, "-o", "out.jsonl", "--save-video", "v.mp4", "--resume"]
    interrupt(4, lambda: shutil.copy(clip, "v.mp4"))
    assert "v.mp4 has appeared since this run began" in detect(*flags)[2]
    assert "v.mp4 exists, and is not from this run" in detect(*flags)[2]
    assert Path("v.mp4").read_bytes() == clip.read_bytes()


def test_no_crop_outlives_its_row(detect):
    flags = ["photos", "-o", "out.jsonl", "--save-crops", "c"]
    detect(*flags)
    (mine := next(Path("c").glob("[!.]*")) / "mine.0.png").write_text("mine")
    Path("photos/001.png").write_text("no longer a picture")
    assert detect(*flags, "--resume")[0] == 3
    assert len(contents(Path("c"))) - 1 == boxes_in("out.jsonl") == 6 * 12
    scores = sorted(found["score"] for row in records("out.jsonl") for found in row.get("detections", ()))
    Path("photos/000.png").write_text("no longer a picture")
    assert detect(*flags, "--overwrite", "--threshold", scores[-20])[0] == 3
    assert 0 < len(contents(Path("c"))) - 1 == boxes_in("out.jsonl") < 6 * 12
    assert mine.read_text() == "mine"


def test_errors_alone_remove_no_crops(detect):
    detect("photos/000.png", "-o", "out.jsonl", "--save-crops", "c")
    before = contents(Path("c"))
    Path("photos/000.png").write_text("no longer a picture")
    assert detect("photos/000.png", "-o", "out.jsonl", "--save-crops", "c", "--overwrite")[0] == 1
    assert contents(Path("c")) == before


def test_crops_are_no_sources_unless_their_folder_is_named(detect):
    detect("photos", "--save-crops", "photos/c")
    for source in ("photos", ".", "photos/**/*.png", "photos/*", os.path.abspath("photos")):
        assert "Images: 7." in detect(source)[2]
    for source in ("photos/c", "photos/c/*/*.png"):
        assert "Images: 84." in detect(source)[2]


def test_what_a_kill_has_left_is_removed_and_nothing_else(detect, clip, interrupt, monkeypatch):
    flags = [clip, "-o", "out.csv", "--save-video", "v.mp4", "--save-crops", "c", "--save-images", "."]
    interrupt(4)
    detect(*flags)
    crop = next(iter(contents(Path("c"))))
    for target in ("v.mp4", "out.csv", "out.csv.jsonl", ".out.csv.jsonl.settings", "clip.mp4.000005.boxes.jpg", crop):
        files._new_scratch(Path(target)).write_text("half")
    (files._new_scratch(Path("set")) / "images").mkdir(parents=True)
    (others := files._new_scratch(Path("other.csv"))).write_text("another run's")
    assert detect(*flags, "--resume", "--save-dataset", "set")[0] == 0
    assert list(Path().rglob("*.tmp")) == [others]


def test_a_link_stands_for_the_video_that_it_leads_to(detect, clip):
    Path("real.mp4").write_text("old")
    os.symlink("real.mp4", "v.mp4")
    assert detect(clip, "--save-video", "v.mp4", "--overwrite")[0] == 0
    assert (os.path.islink("v.mp4"), len(played("real.mp4"))) == (True, 9)


def test_a_shells_glob_may_take_in_the_videos(detect, clip):
    for flags in ([], ["--resume"], ["--overwrite"]):
        assert (
            "Frames: 9."
            in detect(*Path("photos").glob("*.mp4"), "-o", "out.jsonl", "--save-video", "photos", *flags)[2]
        )


def test_a_users_pictures_in_a_folder_of_crops_stay_sources(detect):
    os.makedirs("photos/b/shots")
    for name in ("a.png", "shots/shot.1001.png"):
        photo().save(f"photos/b/{name}")
    detect("photos", "-o", "out.jsonl", "--save-crops", "photos/b", "--overwrite")
    assert "photos/b/a.png" in Path("out.jsonl").read_text()
    assert "photos/b/shots/shot.1001.png (" in detect("photos")[1]


def test_a_tracked_file_that_is_still_growing_is_saved_whole(detect, monkeypatch):
    growing, update = write_video(Path("a.ts"), [photo()] * 9), Tracker.update

    def grow(*arguments):
        with growing.open("ab") as file:
            file.write(b"\x47\x1f\xff\x10" + bytes(184))  # a packet with nothing in it
        return update(*arguments)

    monkeypatch.setattr(Tracker, "update", grow)
    assert (detect(growing, "--track", "--save-video", "v.mp4")[0], len(played("v.mp4"))) == (0, 9)
