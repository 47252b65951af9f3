"""`detect` loses no file, and `--resume` trusts nothing that it cannot check."""

import json
import os
import shutil
from pathlib import Path

import pytest
import transformers
from PIL import Image

from accel_detr.detect_job.journal import Journal
from accel_detr.runs.files import exclusive
from tests.support.commands import files_limited_to
from tests.support.photos import SMALL, contents, photo, records, save_checkpoint
from tests.support.server import serving


def as_the_first_release_left_it(journal):
    settings = Path(f".{journal}.settings")
    stored = {name: value for name, value in json.loads(settings.read_text()).items() if name != "notes"}
    settings.write_text(json.dumps(stored | {"format": 1}))
    os.unlink(f".{journal}.stamps")


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("source", ["fotos", "list.txt", "text.png", "{url}/none.png"])
def test_overwriting_waits_for_the_first_result(detect, tmp_path, output, source):
    detect("photos", "-o", output)
    Path("list.txt").write_text("a.png\nb.png")
    Path("text.png").write_text("<html>")
    before = contents(tmp_path)
    with serving(tmp_path) as url:
        code, _, messages = detect(source.format(url=url), "-o", output, "--overwrite", "--size", 96)
    assert code == 1
    assert "does not exist" in messages or f"{output} stays as it was. The first error" in messages
    assert contents(tmp_path) == before
    assert "Images: 7 (7 of them earlier)" in detect("photos", "-o", output, "--resume")[2]


def test_errors_before_the_first_result_are_kept_in_their_place(detect):
    detect("photos", "-o", "out.jsonl")
    assert detect("gone.png", "photos/001.png", "-o", "out.jsonl", "--overwrite")[0] == 3
    assert [line["image"] for line in records("out.jsonl")] == ["gone.png", "photos/001.png"]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("model/config.json", "is one of the inputs"),
        ("mine.csv", "mine.csv.jsonl is not ours"),
        ("pipe.jsonl", "is a pipe or a device"),
    ],
)
def test_even_overwrite_spares_what_is_no_output(detect, tmp_path, output, message):
    Path("mine.csv.jsonl").write_text('{"question": "?"}\n')
    os.mkfifo("pipe.jsonl")
    model, before = save_checkpoint(tmp_path / "model"), contents(tmp_path)
    code, _, messages = detect("photos", "--model", model, "-o", output, "--overwrite")
    assert (code, message in messages, contents(tmp_path)) == (1, True, before)


def test_a_link_stands_for_its_target(detect, tmp_path):
    detect("photos/000.png", "-o", "real.jsonl")
    os.symlink("real.jsonl", "latest.jsonl")
    with Journal(tmp_path / "real.jsonl", {}) as other:
        other.lock()
        assert "Another run is writing" in detect("photos", "-o", "latest.jsonl", "--resume")[2]
    assert "begun with --size" in detect("photos", "-o", "latest.jsonl", "--resume", "--size", 96)[2]
    Path("real.csv").write_text("old")
    os.symlink("real.csv", "link.csv")
    assert detect("photos", "-o", "link.csv", "--overwrite")[0] == 0
    assert os.path.islink("link.csv")
    assert "photos/006.png" in Path("real.csv").read_text()


def test_an_image_counts_once(detect):
    detect("photos", "-o", "out.jsonl")
    whole = Path("out.jsonl").read_text()
    Path("out.jsonl").write_text(whole * 2)
    assert "Images: 7 (" in detect("photos", "-o", "out.jsonl", "--resume")[2]
    assert Path("out.jsonl").read_text() == whole


def test_settings_that_cannot_be_checked_are_named(detect):
    detect("photos/000.png", "-o", "out.jsonl")
    Path(".out.jsonl.settings").write_text("[]")
    code, _, messages = detect("photos", "-o", "out.jsonl", "--resume")
    assert (code, ".out.jsonl.settings is damaged" in messages) == (1, True)
    os.unlink(".out.jsonl.settings")
    for flags in (["--size", 96], []):  # a guess does not become the run's own
        assert "warning: .out.jsonl.settings was missing" in detect("photos", "-o", "out.jsonl", "--resume", *flags)[2]
    assert len(records("out.jsonl")) == 7


def test_a_replaced_image_is_done_again_and_a_copied_one_is_not(detect):
    photo().save("photos/same size.bmp")
    detect("photos", "-o", "out.csv")
    photo(60, 90).save("photos/000.png")
    photo(seed=1).save("photos/same size.bmp")
    os.utime("photos/001.png", (1, 1))
    messages = detect("photos", "-o", "out.csv", "--resume")[2]
    assert "has 2 images that have changed" in messages
    assert "Images: 8 (6 of them earlier)" in messages
    detect("photos", "-o", "fresh.csv")
    assert sorted(Path("out.csv").read_text().splitlines()) == sorted(Path("fresh.csv").read_text().splitlines())
    assert "warning" not in detect("photos", "-o", "out.csv", "--resume")[2]


def test_without_stamps_a_newer_image_is_named(detect):
    detect("photos", "-o", "out.jsonl")
    as_the_first_release_left_it("out.jsonl")
    os.utime("photos/002.png", (2**32, 2**32))
    assert "older than 1 of its images, such as photos/002.png" in detect("photos", "-o", "out.jsonl", "--resume")[2]


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("is_edited", [False, True])
def test_an_edited_export_is_set_aside(detect, is_old, is_edited):
    detect("photos/000.png", "-o", "out.csv")
    if is_old:
        as_the_first_release_left_it("out.csv.jsonl")
    if is_edited:
        Path("out.csv").write_text("my corrections")
    assert ("is now out.edited-1.csv" in detect("photos", "-o", "out.csv", "--resume")[2]) == is_edited
    assert [path.read_text() for path in Path().glob("out.edited*")] == ["my corrections"] * is_edited
    assert "photos/006.png" in Path("out.csv").read_text()


def test_an_export_without_its_journal(detect):
    detect("photos", "-o", "out.csv")
    os.unlink("out.csv.jsonl")
    assert "its journal out.csv.jsonl is gone" in detect("photos", "-o", "out.csv", "--resume")[2]


@pytest.mark.parametrize("is_old", [False, True])
def test_pictures_of_an_added_folder_replace_none(detect, is_old):
    os.mkdir("more")
    photo(50, 40).save("more/000.png")
    flags = ["-o", "out.jsonl", "--resume", "--save-images"]
    detect("photos", *flags, "seen")
    if is_old:
        as_the_first_release_left_it("out.jsonl")
    assert detect("more", *flags, "seen")[0] == 0
    assert sorted(Image.open(path).size for path in Path("seen").rglob("000*")) == [(50, 40), (96, 64)]
    assert "was begun with --save-images" in detect("photos", *flags, "seen2")[2]


def test_another_runs_pictures_are_safe(detect, tmp_path):
    detect("photos/000.png", "-o", "first.jsonl", "--save-images", "seen")
    detect("photos/001.png", "-o", "second.jsonl", "--save-images", "seen", "--size", 96)
    code, _, messages = detect("photos", "-o", "first.jsonl", "--save-images", "seen", "--resume")
    assert (code, "001.png.boxes.jpg exists, and is not from this run" in messages) == (1, True)
    with exclusive(tmp_path / "seen/pictures"):
        assert "Another run is writing seen." in detect("photos/005.png", "--save-images", "seen")[2]


def test_a_full_disk_leaves_no_cut_off_picture_and_an_old_one_is_made_again(detect):
    Image.effect_noise((400, 300), 60).save("noise.png")
    flags = ["noise.png", "-o", "out.jsonl", "--save-images", "seen", "--resume"]
    with files_limited_to(8000):
        assert "Cannot write seen/noise.png.boxes.jpg" in detect(*flags)[2]
    assert not contents(Path("seen"))
    detect(*flags)
    whole = contents(Path("seen"))
    os.truncate("seen/noise.png.boxes.jpg", 8000)
    assert detect(*flags)[0] == 0
    assert (contents(Path("seen")), len(records("out.jsonl"))) == (whole, 1)


@pytest.mark.parametrize("again", ["--resume", "--overwrite"])
def test_a_shells_glob_may_take_in_the_pictures(detect, again):
    for flags in ([], [again]):
        code, _, messages = detect(
            *sorted(Path("photos").glob("[!.]*")), "-o", "out.jsonl", "--save-images", "photos", *flags
        )
        assert (code, "Images: 7" in messages) == (0, True)


def test_boxes_are_drawn_on_the_picture_that_a_url_gave(detect, tmp_path, monkeypatch):
    from accel_detr.detection.runner import Runner

    finish = Runner.collect
    monkeypatch.setattr(Runner, "collect", lambda *args: shutil.copy("photos/001.png", "camera.png") and finish(*args))
    shutil.copy("photos/000.png", "camera.png")
    with serving(tmp_path) as url:
        assert detect(f"{url}/camera.png", "--save-images", "seen")[0] == 0
    assert [Image.open(path).size for path in contents(Path("seen"))] == [(96, 64)]
    shutil.copy("photos/000.png", "camera.png")
    assert "camera.png has changed" in detect("camera.png", "--save-images", "seen")[1]


def test_a_mistyped_source_adds_no_row_when_resuming(detect, tmp_path):
    detect("photos", "-o", "out.csv")
    before = contents(tmp_path)
    assert (detect("fotos", "-o", "out.csv", "--resume")[0], contents(tmp_path)) == (1, before)


def test_overwrite_covers_the_pictures_that_were_there_and_no_later_ones(detect):
    flags = ["-o", "out.jsonl", "--save-images", "seen"]
    os.mkdir("seen")
    photo().save("seen/001.png.boxes.jpg")
    detect("photos/000.png", *flags, "--overwrite")
    assert detect("photos/001.png", *flags, "--resume")[0] == 0
    photo().save("seen/002.png.boxes.jpg")
    os.truncate("seen/002.png.boxes.jpg", 500)
    assert "is not from this run" in detect("photos", *flags, "--resume")[2]


def test_the_first_releases_pictures_stay_its_own_and_its_other_boxes_are_named(detect, tmp_path):
    model = save_checkpoint(tmp_path / "model")
    transformers.DetrImageProcessor(size=SMALL, pad_size={"height": 128, "width": 128}).save_pretrained(model)
    flags = ["-o", "out.jsonl", "--save-images", "seen", "--resume", "--model", model]
    detect("photos/000.png", *flags)
    as_the_first_release_left_it("out.jsonl")
    for name in ("001.png", "002.png"):
        photo().save(f"seen/{name}.boxes.jpg")
        code, _, messages = detect(f"photos/{name}", *flags)
        assert (code, "did not follow this model's processor" in messages) == (0, True)
