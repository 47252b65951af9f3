"""A `detect` run of journal format 1 with stamps, over URLs and videos, that was stopped within its last video."""

import json
import shutil
from pathlib import Path

import pytest

from accel_detr.checkpoints.loading import fingerprint
from tests.released.make_video_run import FOLDER, MODEL, command
from tests.support import tiny
from tests.support.photos import contents, photo, records
from tests.support.server import serving
from tests.support.videos import played, write_video


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "run"))
    with serving(Path.cwd()) as served:
        for path in Path().glob("*out.csv*"):
            path.write_text(path.read_text().replace("http://server", served).replace("/photographs", str(Path.cwd())))
        settings = Path(".out.csv.jsonl.settings")  # transformers 4 has a model of its own
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"--model": fingerprint(MODEL)}))
        yield served


def test_it_is_completed_with_all_its_rows_and_without_its_secrets(cli, url):
    before = records("out.csv.jsonl")
    Path("a.png").unlink()  # what is done is not read again
    code, _, log = cli(*command(url), "--resume")
    after = records("out.csv.jsonl")
    assert (code, "Images: 2 (2 of them earlier). Frames: 9." in log, "they are renamed" in log) == (3, True, True)
    assert [row.get("detections") for row in after[:9]] == [row.get("detections") for row in before]
    assert [(row["image"], row["frame"]) for row in after[9:]] == [("b.mp4", 3), ("b.mp4", 4)]
    assert not [path for path in Path().glob("*out.csv*") if b"SECRET" in path.read_bytes()]
    assert len(played("videos/b.mp4.boxes.mp4")) == 5
    assert len(contents(Path("crops"))) == sum(len(row.get("detections", ())) for row in after)
    if tiny.V5:  # whose model found the stored boxes
        assert [row["detections"][0]["track_id"] for row in after[6:]] == [None, 1, 1, 1, 1]
    assert ("warning" in cli(*command(url), "--resume")[2], records("out.csv.jsonl")) == (False, after)


def test_it_keeps_its_queries_if_asked_and_owns_its_unsigned_videos(cli, url):
    write_video(Path("a.mp4"), [photo()] * 3)
    assert cli(*command(url), "--resume", "--keep-query")[0] == 3
    assert records("out.csv.jsonl")[1]["image"] == f"{url}/gone.png?token=SECRET"
    assert len(played("videos/a.mp4.boxes.mp4")) == 3
