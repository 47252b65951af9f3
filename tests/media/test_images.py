import io
import socket
import struct
import threading
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

from accel_detr.errors import InputError
from accel_detr.media import download, images
from accel_detr.media.drawing import Detection, draw_detections
from accel_detr.media.images import load_image
from tests.support.photos import photo
from tests.support.server import answering, serving

GREYS = np.arange(48 * 32).reshape(32, 48) // 6
PICTURE = Image.fromarray(GREYS.astype(np.uint8)).convert("RGB")


def distance(first, second):
    assert first.size == second.size
    assert first.mode == "RGB"
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", PICTURE.convert("L")),
        ("palette.gif", PICTURE.quantize()),
        ("opaque.png", PICTURE.convert("RGBA")),
        ("cmyk.jpg", PICTURE.convert("CMYK")),
        ("16-bit.png", Image.fromarray((GREYS * 257).astype(np.uint16))),
        ("32-bit.tif", Image.fromarray((GREYS * 257).astype(np.int32))),
        ("float.tif", Image.fromarray((GREYS / 255).astype(np.float32))),
        ("my photo 猫.WEBP", PICTURE),
    ],
)
def test_ordinary_files_give_the_same_picture(tmp_path, name, image):
    image.save(tmp_path / name)
    assert distance(load_image(tmp_path / name), PICTURE) < 1.5
    assert distance(load_image((tmp_path / name).rename(tmp_path / "wrong.bmp")), PICTURE) < 1.5


def test_transparent_pixels_are_white(tmp_path):
    logo = Image.new("RGBA", (2, 2), (9, 9, 9, 0))
    logo.putpixel((1, 1), (9, 9, 9, 255))
    logo.save(tmp_path / "clear.png")
    assert load_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif)
    assert distance(load_image(tmp_path / "phone.jpg"), PICTURE) < 1.5


def test_real_files(real_data):
    upright = load_image(real_data / "exif/Landscape_1.jpg")
    for orientation in (3, 6, 8):
        assert distance(load_image(real_data / f"exif/Landscape_{orientation}.jpg"), upright) < 5
    formats = real_data / "formats"
    assert distance(load_image(formats / "pil_sample_cmyk.jpg"), load_image(formats / "pil_sample_rgb.jpg")) < 15
    assert 64 < np.asarray(load_image(formats / "basn0g16.png")).mean() < 192
    assert {load_image(file).mode for file in formats.iterdir() if "LICENSE" not in file.name} == {"RGB"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("none.jpg", "does not exist"), (".", "is a folder"), ("cut.png", "is whole")]
    + [(name, "is not an image") for name in ("text.jpg", "short.jpg")],
)
def test_a_bad_file_is_named(tmp_path, name, message):
    (tmp_path / "text.jpg").write_text("<html>")
    (tmp_path / "short.jpg").write_text("x\n")
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:900])
    with pytest.raises(InputError, match=message) as error:
        load_image(tmp_path / name)
    assert str(tmp_path / name) in str(error.value)


def test_urls(tmp_path, monkeypatch):
    PICTURE.save(tmp_path / "a 猫.png")
    with serving(tmp_path) as url:
        assert distance(load_image(f"{url}/a 猫.png"), PICTURE) == 0
        assert distance(load_image(f"{url}/a%20%E7%8C%AB.png"), PICTURE) == 0
        with pytest.raises(InputError, match=r"none\.png \(HTTP Error 404"):
            load_image(f"{url}/none.png")
        monkeypatch.setattr(download, "LIMIT_BYTES", 10)
        with pytest.raises(InputError, match="larger than"):
            load_image(f"{url}/a 猫.png")
    with pytest.raises(InputError, match="Cannot download"):
        load_image(f"{url}/a 猫.png")


def test_boxes_are_drawn_where_they_are_even_past_the_edge():
    black = Image.new("RGB", (200, 200))
    picture = draw_detections(black, [Detection("猫", 1, 0.9, (50, 60, 250, 150))])
    assert picture.getpixel((50, 100)) == picture.getpixel((199, 100)) == picture.getpixel((120, 150)) != (0, 0, 0)
    assert picture.getpixel((120, 100)) == picture.getpixel((20, 100)) == (0, 0, 0)
    assert black.getbbox() is None


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    photo().save(path, exif=exif)
    with Image.open(path) as stored:
        expected = ImageOps.exif_transpose(stored)
    assert expected.size == images.read_header(path).size == ((64, 96) if 4 < orientation < 9 else (96, 64))
    assert distance(load_image(path), expected) == distance(load_image(path.read_bytes()), expected) == 0


@pytest.mark.parametrize("size", [(1600, 1200), (1601, 1207)])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_large_jpeg_is_decoded_small_and_stays_in_place(tmp_path, size, orientation):
    exif, path = Image.Exif(), tmp_path / "large.jpg"
    exif[0x0112] = orientation
    stripes = np.add.outer(np.arange(size[1]) // 160, np.arange(size[0]) // 160) % 2 * 255
    Image.fromarray(stripes.astype(np.uint8)).save(path, exif=exif)
    wanted = (150, 200) if orientation == 6 else (200, 150)
    reduced, full = images.read_picture(path, lambda _: wanted), load_image(path)
    assert reduced.size == full.size
    assert reduced.image.size == wanted
    assert distance(reduced.image, full.resize(wanted, Image.Resampling.BOX)) < 4


def jpeg_claiming(width, height):
    file = io.BytesIO()
    PICTURE.save(file, "JPEG")
    return file.getvalue().replace(b"\x08\x00\x20\x00\x30", b"\x08" + struct.pack(">HH", height, width))


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_is_above_phones_and_is_ours_alone():
    limit = Image.MAX_IMAGE_PIXELS
    assert images.read_picture(jpeg_claiming(16320, 12240), lambda _: (1066, 800)).image.size == (2040, 1530)
    with pytest.raises(InputError, match="20000x20000, and must have 1 to 300,000,000 pixels"):
        load_image(jpeg_claiming(20000, 20000))
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_damaged_files_give_a_picture_or_our_error(kind):
    draw, file, refused = np.random.default_rng(0), io.BytesIO(), 0
    photo().save(file, kind)
    for trial in range(60):
        data = np.frombuffer(file.getvalue(), np.uint8).copy()
        data[draw.integers(min(len(data), 200), size=3)] = draw.integers(256, size=3)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                assert load_image(data[: draw.integers(len(data)) if trial % 2 else None].tobytes()).mode == "RGB"
        except InputError:
            refused += 1
    assert refused >= 25


def test_a_slow_url_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "LIMIT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="timed out"):
        load_image(f"http://127.0.0.1:{silent.getsockname()[1]}/a.jpg")


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_one_deadline_holds_for_headers_and_body_and_the_connection_is_closed(monkeypatch, start):
    monkeypatch.setattr(download, "LIMIT_SECONDS", 0.5)
    is_cut_off = threading.Event()

    def dripping(request):
        try:
            request.wfile.write(start)
            for _ in range(3000):
                request.wfile.write(b"x")
                request.server.is_stopped.wait(0.02)
        except OSError:
            is_cut_off.set()

    with answering(dripping) as server:
        with pytest.raises(InputError, match=r"timed out after 0\.5 s"):
            load_image(f"{server.url}/a.jpg")
        assert is_cut_off.wait(30)
