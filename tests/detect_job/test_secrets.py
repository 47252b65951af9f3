"""No secret of a URL reaches a row, a file, a pickle or a message."""

import pickle
from pathlib import Path

import pytest

from accel_detr import Detector
from accel_detr.errors import AccelDetrError
from accel_detr.media import urls
from tests.support.photos import records
from tests.support.server import answering, picture, send
from tests.support.videos import jpegs, send_parts, write_video

QUERY = "?user=admin&pass=ab;SECRET&X-Amz-Signature=SECRET&SECRET"


@pytest.fixture
def server(tmp_path_factory):
    video = write_video(tmp_path_factory.mktemp("served") / "a.mp4", 3).read_bytes()

    def answer(request):
        if "moved" in request.path:
            send(request, status=302, Location=f"gopher://127.0.0.1{request.path}")
        elif "gone" in request.path:
            request.send_error(404, request.path)
        elif "text" in request.path:
            send(request, request.path.encode())
        elif ".mp4" in request.path:
            send(request, video)
        elif ".png" in request.path:
            picture(request)
        else:
            send_parts(request, jpegs(1000))

    with answering(answer) as running:
        yield running


def every_kind(server):
    paths = ["a.png", "a.mp4", "SECRET/a.mjpg", "SECRET/video.cgi", "moved.png", "gone.png", "gone.mp4", "text.png"]
    return [*(f"http://u:SECRET@{server.host}/{path}{QUERY}" for path in paths), f"ftp://u:SECRET@{server.host}/a.mp4"]


def test_nothing_that_detect_writes_or_says_has_a_secret(detect, server):
    Path("list.txt").write_text("\n".join(every_kind(server)))
    savers = [word for kind in ("images", "crops", "video") for word in (f"--save-{kind}", f"out/{kind}")]
    runs = [detect("list.txt", "--duration", 0.3, "--track", "-o", "out/a.csv", *savers, "--resume") for _ in range(2)]
    runs += [detect(url, "--duration", 0.1) for url in every_kind(server)]
    assert [code for code, _, _ in runs] == [3, 3, 0, 0, 0, 3, 3, 3, 3, 3, 1]
    rows = records("out/a.csv.jsonl")
    assert (len({row["image"] for row in rows}), sum("error" in row for row in rows)) == (9, 6)
    assert "not among the sources" not in runs[1][2]
    written = [bytes(path) + path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert not [data[:300] for data in [*written, repr(runs).encode()] if b"SECRET" in data]


@pytest.mark.parametrize("options", [{}, {"keep_images": False}, {"tile": 64}])
def test_no_pickled_result_has_a_secret(checkpoint, server, options):
    detector = Detector.from_pretrained(checkpoint, threshold=0, **options)
    results = list(detector(every_kind(server), errors="record", duration=0.2))
    assert len({result.image for result in results if not result.error}) == 3
    assert {(type(result.image), type(result.to_dict()["image"])) for result in results} == {(str, str)}
    assert b"SECRET" not in pickle.dumps([results, [result.to_dict() for result in results]])
    assert results[1].draw().size == (96, 64)
    with pytest.raises(AccelDetrError, match="keep_images=True"):
        pickle.loads(pickle.dumps(results[1])).draw()


def test_a_run_gets_its_whole_queries_when_asked_and_loses_them_again(detect, server, checkpoint):
    sources = [f"{server.url}/a.png?id=1", f"{server.url}/a.png?id=2", f"{server.url}/a.mp4?id=3"]
    detect(*sources, "-o", "out.csv")
    hidden, asked = Path("out.csv").read_text(), len(server.requests)
    assert "they are renamed" in detect(*sources, "-o", "out.csv", "--resume", "--keep-query")[2]
    assert [row["image"] for row in records("out.csv.jsonl")] == [*sources, *sources[2:] * 2]
    assert "?id=2," in Path("out.csv").read_text()
    assert detect(*sources, "-o", "out.csv", "--resume")[0] == 0
    assert (Path("out.csv").read_text(), len(server.requests)) == (hidden, asked)
    assert Detector.from_pretrained(checkpoint, keep_query=True)(sources[0]).image == sources[0]


def test_a_run_keeps_its_names_on_another_machine(detect, server, monkeypatch):
    sources = [f"{server.url}/a.png?id={number}" for number in range(3)]
    detect(*sources, "-o", "whole.jsonl")
    detect(sources[0], "-o", "out.jsonl")
    monkeypatch.setattr(urls, "own_key", lambda: "another user's")
    assert "Images: 3 (1 of them earlier)" in detect(*sources, "-o", "out.jsonl", "--resume")[2]
    assert records("out.jsonl") == records("whole.jsonl")


def test_every_row_loses_its_query_again_and_saved_files_keep_their_names(detect, server):
    sources = [f"http://{login}@{server.host}/a.png?sig=SECRET" for login in ("a:1", "b:2")]
    flags = [
        *sources,
        f"{server.url}/cam?token=SECRET",
        "-o",
        "out.csv",
        "--save-dataset",
        "set",
        "--save-images",
        "seen",
    ]
    detect(*flags, "--keep-query")
    assert Path("out.csv").read_text().count("SECRET") > 3
    assert [detect(*flags, "--resume")[0] for _ in range(2)] == [3, 3]
    assert ("SECRET" in Path("out.csv").read_text(), len(records("out.csv.jsonl"))) == (False, 3)
    detect(*sources, "--save-images", "seen", "--overwrite")
    assert len(list(Path("seen").glob("*.jpg"))) == 2
