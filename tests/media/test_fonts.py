import matplotlib
import pytest
from PIL import Image

from accel_detr.media import fonts
from accel_detr.media.drawing import Detection, draw_detections


@pytest.fixture(autouse=True)
def _fresh():
    fonts.lettering.cache_clear()
    yield
    fonts.lettering.cache_clear()


def drawn(label):
    return draw_detections(Image.new("RGB", (200, 100)), [Detection(label, 7, 0.9, (10, 50, 150, 90))]).tobytes()


def test_latin_greek_and_cyrillic_need_no_font_on_the_machine(monkeypatch):
    monkeypatch.setattr(fonts, "_installed", list)
    assert len(set(map(drawn, "ÄèßłγΩкж"))) == 8
    assert [fonts.lettering(label, 7)[0] for label in ("кот", "猫 1", "a\nb")] == ["кот", "? 1 #7", "a\\nb"]


def test_other_letters_come_from_the_first_font_that_has_them(monkeypatch, tmp_path):
    (tmp_path / "damaged.ttf").write_text("no font")
    other = f"{matplotlib.get_data_path()}/fonts/ttf/STIXGeneral.ttf"
    monkeypatch.setattr(fonts, "_installed", lambda: [str(tmp_path / "damaged.ttf"), other])
    assert fonts.lettering("の", 7) == ("の", other)
    assert drawn("の") != drawn("?")
