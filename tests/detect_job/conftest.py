from pathlib import Path

import pytest

from accel_detr.detect_job.outputs import Outputs
from tests.support.photos import save_photos
from tests.support.videos import write_video


@pytest.fixture
def detect(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_photos(tmp_path / "photos", 7)
    return lambda *arguments: cli("detect", "--model", checkpoint, "--threshold", 0, *arguments)


@pytest.fixture
def clip(detect):
    return write_video(Path("photos/clip.mp4"), 9)


def _ctrl_c():
    raise KeyboardInterrupt


@pytest.fixture
def interrupt(monkeypatch):
    """A function that presses Ctrl-C once, or calls `action`, when a frame at or past this one is to be written."""
    add = Outputs.add

    def at(frame, action=_ctrl_c):
        done = []

        def interrupted(self, record, *rest):
            if record.get("frame", 0) >= frame and not done:
                done.append(record)
                action()
            add(self, record, *rest)

        monkeypatch.setattr(Outputs, "add", interrupted)

    return at
