import io
import os

import pytest

from accel_detr.data.sources import find_images
from accel_detr.errors import InputError
from tests.support.photos import photo

FOUND = ["photos/a [1].JPG", "photos/no extension", "photos/sub/猫 b.png"]


@pytest.fixture(autouse=True)
def _tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("photos/sub")
    for name in [*FOUND, "photos/._a.jpg", "photos/a.jpg.boxes.jpg"]:
        photo().save(name, "PNG")
    (tmp_path / "photos/notes.txt").write_text("not an image")
    os.symlink("..", "photos/sub/loop")


def test_folders_globs_and_repeats():
    assert find_images(["photos"]) == find_images(["photos/[an]*", "photos/*/*.png"]) == FOUND
    assert find_images(["photos/a [1].JPG", "./photos/"]) == [FOUND[0], *(f"./{name}" for name in FOUND[1:])]
    assert find_images(["missing.jpg", "https://example.com/a?b=[1]"]) == ["missing.jpg", "https://example.com/a?b=[1]"]
    with pytest.raises(InputError, match=r"no images in photos/\*\.gif"):
        find_images(["photos/*.gif"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_lists_as_people_save_them(tmp_path, encoding):
    lines = ["# holiday", '"a [1].JPG" ', "", "photos/no extension", "sub\\猫 b.png", "gone.jpg"]
    (tmp_path / "photos/list.TXT").write_bytes("\r\n".join(lines).encode(encoding))
    assert find_images(["photos/list.TXT"]) == [*FOUND, "gone.jpg"]


def test_a_list_on_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(FOUND).encode())))
    assert find_images(["-"]) == FOUND
