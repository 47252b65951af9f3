import glob
import io
import itertools
import os

import pytest

from accel_detr.errors import InputError
from accel_detr.media.finding import find_sources
from tests.support.photos import photo

FOUND = ["photos/a [1].JPG", "photos/no extension", "photos/sub/猫 b.png"]


def find_images(given, **options):
    return [source.name for source in find_sources(given, **options)]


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
    assert find_images(["missing.jpg", "https://example.com/a[1]"]) == ["missing.jpg", "https://example.com/a[1]"]
    with pytest.raises(InputError, match=r"no images in photos/\*\.gif"):
        find_images(["photos/*.gif"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_lists_as_people_save_them(tmp_path, encoding):
    lines = ["# holiday", '"a [1].JPG" ', "", "photos/no extension", "sub\\猫 b.png", "gone.jpg"]
    (tmp_path / "photos/list.TXT").write_bytes("\r\n".join(lines).encode(encoding))
    assert find_images(["photos/list.TXT"]) == [*FOUND, "gone.jpg"]


def test_a_list_on_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(FOUND).encode())))
    assert find_images(["-"]) == FOUND


@pytest.mark.parametrize("pattern", ["**/*.png", "photos/**/*.png", "*/**/sub/**/*.png", "{here}/**/*.png"])
def test_a_glob_goes_round_no_loop(tmp_path, pattern):
    for name in ("self", "again"):
        os.symlink(".", f"photos/sub/{name}")
    assert list(map(os.path.relpath, find_images([pattern.format(here=tmp_path)]))) == FOUND[2:]


def test_a_glob_finds_what_pythons_own_finds(tmp_path):
    os.unlink("photos/sub/loop")
    os.makedirs("far/a [2]")
    photo().save("far/a [2]/c.png")
    os.symlink("../far", "photos/linked")
    for pattern in ("photos/**/*.png", "**/c.png", "./**/*.png", "*/**/**/*b.png", "photos/**/a*/*"):
        assert find_images([pattern]) == sorted(set(glob.glob(pattern, recursive=True)))
    assert sorted(find_images(["photos/**"])) == sorted([*FOUND, "photos/linked/a [2]/c.png"])


def test_folders_that_all_link_to_each_other():
    for first, second in itertools.permutations(range(12), 2):
        os.makedirs(f"photos/{first}", exist_ok=True)
        os.symlink(f"../{second}", f"photos/{first}/{second}")
    assert find_images(["photos"]) == FOUND


def test_a_list_names_files_as_the_disk_has_them_and_another_encoding_is_named(tmp_path):
    names = ["猫.png", "café.png", os.fsdecode(b"cr\xe8me.png")]
    for name in names:
        photo().save(name)
    (tmp_path / "list.txt").write_bytes(os.fsencode("\n".join(names)))
    assert find_images(["list.txt"]) == names
    (tmp_path / "list.txt").write_text("café.png", "cp1252")
    with pytest.raises(InputError, match=r"list\.txt: .*save it as UTF-8"):
        find_images(["list.txt"])
