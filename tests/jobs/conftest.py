import pytest

from tests.support.photos import save_photos


@pytest.fixture
def detect(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_photos(tmp_path / "photos", 7)
    return lambda *arguments: cli("detect", "--model", checkpoint, "--threshold", 0, *arguments)
