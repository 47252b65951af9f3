"""Every page of a TIFF is detected."""

import csv
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from accel_detr import Detector, evaluate
from accel_detr.media.images import read_header
from tests.support.labels import write
from tests.support.photos import contents, photo, records
from tests.support.server import serving

PAGES = [photo(96, 64, 1), photo(60, 90, 2), photo(120, 50, 3)]


@pytest.fixture
def document(detect):
    PAGES[0].save("photos/003.tiff", save_all=True, append_images=PAGES[1:])
    return Path("photos/003.tiff")


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"tile": 64}])
def test_each_page_has_the_result_of_its_picture(document, checkpoint, options):
    detector = Detector.from_pretrained(checkpoint, threshold=0, **options)
    with serving("photos") as url:
        for source in (document, document.read_bytes(), f"{url}/003.tiff"):
            results = detector(source)
            assert [(result.page, result.pages) for result in results] == [(1, 3), (2, 3), (3, 3)]
            for result, page in zip(results, PAGES, strict=True):
                assert result.scores == pytest.approx(detector(page).scores, abs=1e-4)
                assert result.picture().tobytes() == page.tobytes()


def test_rows_and_saved_files_have_their_pages_and_single_pictures_have_none(detect, document):
    photo().save("photos/single.tif")
    log = detect("photos", "-o", "out.csv", "--save-images", "seen", "--save-crops", "c", "--save-dataset", "set")[2]
    rows = records("out.csv.jsonl")
    assert ([row.get("page") for row in rows], "Images: 11." in log) == ([None] * 4 + [1, 2, 3] + [None] * 4, True)
    assert [Image.open(f"seen/003.tiff.00000{n}.boxes.jpg").size for n in (1, 2, 3)] == [page.size for page in PAGES]
    assert (len(contents(Path("c"))), len(contents(Path("set/images")))) == (11 * 12, 11)
    with open("out.csv", encoding="utf-8-sig") as file:
        assert {row["page"] for row in csv.DictReader(file)} == {"", "1", "2", "3"}


def test_a_run_that_was_cut_off_between_pages_is_completed(detect, document):
    detect(document, "photos/000.png", "-o", "out.jsonl", "--save-crops", "c")
    whole = Path("out.jsonl").read_text()
    for lines in (2, 3, 4):
        Path("out.jsonl").write_text("".join(whole.splitlines(keepends=True)[:lines]))
        assert detect(document, "photos/000.png", "-o", "out.jsonl", "--save-crops", "c", "--resume")[0] == 0
        assert (Path("out.jsonl").read_text(), len(contents(Path("c")))) == (whole, 4 * 12)


def test_a_page_that_cannot_be_used_costs_one_row(detect, document):
    assert detect(document, "-o", "out.jsonl", "--max-pixels", 6000)[0] == 3
    assert [(row["page"], "error" in row) for row in records("out.jsonl")] == [(1, True), (2, False), (3, False)]


def test_overviews_and_masks_are_no_pages(checkpoint, tmp_path):
    with tifffile.TiffWriter(tmp_path / "map.tif") as file:
        file.write(np.asarray(PAGES[0]))
        file.write(np.asarray(PAGES[0])[::2, ::2], subfiletype=1)
        file.write(np.ones((64, 96), bool), subfiletype=4, photometric="mask")
    assert Detector.from_pretrained(checkpoint)(tmp_path / "map.tif").page is None


def test_pages_are_found_after_a_thumbnail_and_between_masks(checkpoint, tmp_path):
    with tifffile.TiffWriter(tmp_path / "scan.tif") as file:
        file.write(np.asarray(PAGES[0])[::4, ::4], subfiletype=1)
        for page in PAGES:
            file.write(np.asarray(page))
            file.write(np.ones(page.size[::-1], bool), subfiletype=4, photometric="mask")
    results = Detector.from_pretrained(checkpoint)(tmp_path / "scan.tif")
    assert [result.picture().tobytes() for result in results] == [page.tobytes() for page in PAGES]
    assert read_header(tmp_path / "scan.tif").size == PAGES[0].size


def test_labels_are_for_the_first_page(document, checkpoint):
    write(Path("photos/003.txt"), "0 0.5 0.5 0.5 0.5")
    write(Path("photos/classes.txt"), "cat")
    Path("photos/003.png").unlink()
    with pytest.warns(UserWarning, match="no label file"):
        assert evaluate(Detector.from_pretrained(checkpoint), "photos").images == 7
