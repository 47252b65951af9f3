"""Writes a `detect` run over URLs and videos, with tracks and all that it can save, stopped within its last video.

Copy it to the same place in a checkout of c0f9772, and there run:

    PYTHONPATH=src python -m tests.released.make_video_run
"""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from accel_detr.cli.main import main
from tests.released import make_stored_files
from tests.support.photos import photo
from tests.support.server import serving
from tests.support.videos import write_video

FOLDER = Path(__file__).parent / "video-run"
MODEL = make_stored_files.FOLDER / "model"


def command(url):
    host = url.removeprefix("http://")
    sources = [f"http://me:SECRET@{host}/a.png?token=SECRET&pwd=SECRET", f"{url}/gone.png?token=SECRET"]
    sources += [f"{url}/a.mp4?token=SECRET&ticket=SECRET", "a.mp4", "b.mp4"]
    savers = ["--save-video", "videos", "--save-crops", "crops"]
    return ["detect", *sources, "-o", "out.csv", "--track", *savers, "--model", str(MODEL), "--threshold", "0.1"]


def stopping(add):
    def added(self, record, *rest):
        if (record["image"], record.get("frame")) == ("b.mp4", 3):
            raise KeyboardInterrupt
        add(self, record, *rest)

    return added


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, serving(scratch) as url:
        os.chdir(scratch)
        photo().save("a.png")
        write_video(Path("a.mp4"), [photo()] * 2)
        write_video(Path("b.mp4"), [photo()] * 5)
        from accel_detr.jobs.outputs import Outputs  # where that release has it

        with mock.patch.object(Outputs, "add", stopping(Outputs.add)):
            main(command(url))
        for path in Path().glob("*out.csv*"):
            path.write_text(path.read_text().replace(url, "http://server").replace(scratch, "/photographs"))
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(scratch, FOLDER, ignore=shutil.ignore_patterns("*.lock"))
