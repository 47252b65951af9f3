"""Pictures of any depth show what an 8-bit one shows, to `detect` and to `train`."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from accel_detr import Detector
from accel_detr.detection.preparing import prepare, take
from accel_detr.labels.dataset import LabelledImage, LabelledSet
from accel_detr.media.images import load_image
from accel_detr.media.pixels import from_array
from accel_detr.training.dataset import TrainingImages
from accel_detr.training.sampler import Draw

LEVELS = np.linspace(0, 1, 64 * 96).reshape(64, 96)
COLOURS = np.stack([LEVELS, LEVELS[::-1], LEVELS**2], -1)


def assert_shows(image, expected):
    expected = expected[..., None] if expected.ndim == 2 else expected
    assert np.abs(np.asarray(image) - 255 * expected).max() <= 1.5


def png(samples):
    """Pillow writes no 16-bit colour."""
    height, width, channels = samples.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)


def tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


@pytest.mark.parametrize("bits", [8, 9, 10, 11, 12, 13, 14, 16])
@pytest.mark.parametrize("picture", [LEVELS, COLOURS], ids=["grey", "colour"])
def test_a_sensors_bits_in_16(bits, picture):
    samples = (picture * (2**bits - 1)).round().astype(np.uint16)
    files = [
        png(np.atleast_3d(samples)),
        tiff(samples),
        tiff(samples, byteorder=">"),
        tiff(samples, compression="zlib"),
    ]
    files += [png(np.dstack([samples, np.full(LEVELS.shape, opaque)])) for opaque in (65535, 2**bits - 1)]
    for file in files:
        assert_shows(load_image(file), picture)
    assert_shows(from_array(samples).convert("RGB"), picture)


def test_a_dim_16_bit_picture_stays_dim():
    assert_shows(load_image(tiff((LEVELS * 0.3 * 65535).astype(np.uint16))), LEVELS * 0.3)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, high, "f4") for high in (1, 1.001, 3, 255.5, 4095, 65535, 1e6, 3e38)]
    + [(-0.001, 1, "f4"), (-1, 1, "f4"), (-2.1, 2.6, "f4"), (-3e38, 3e38, "f4"), (-1024, 3071, "i2"), (0, 4095, "i4")],
)
def test_floats_and_signed_numbers(low, high, dtype):
    assert_shows(load_image(tiff((low + LEVELS * (high - low)).astype(dtype))), LEVELS)


def test_missing_values_are_black_and_a_dim_float_picture_stays_dim():
    pixels = (LEVELS / 2).astype("f4")
    pixels[0, :3] = np.nan, np.inf, -np.inf
    assert_shows(load_image(tiff(pixels)), LEVELS / 2)
    assert_shows(load_image(tiff((LEVELS * 128).astype("f4"))), LEVELS * 128 / 255)


@pytest.mark.parametrize(("white", "dtype"), [(255, "u1"), (65535, "u2"), (4095, "u2"), (1, "f4")])
def test_white_is_zero(white, dtype):
    file = tiff(((1 - LEVELS) * white).astype(dtype), photometric="miniswhite")
    assert_shows(load_image(file), LEVELS)
    assert_shows(load_image(take(Image.open(io.BytesIO(file)))), LEVELS)


def test_training_sees_what_detection_sees(checkpoint, tmp_path):
    (path := tmp_path / "x-ray.png").write_bytes(png((LEVELS[..., None] * 4095).round()))
    settings = Detector.from_pretrained(checkpoint).preprocessing
    samples = TrainingImages(LabelledSet([], [LabelledImage(str(path), (96, 64))], []), settings, "none")
    learnt = samples[Draw(0, (96, 64), 0, cropped=False)]["pixel_values"].permute(1, 2, 0)
    assert_shows((learnt - torch.tensor(settings.offset)) / torch.tensor(settings.gain), LEVELS)
    assert_shows(prepare(path, settings).canvas, LEVELS)


def test_a_hot_pixel_an_opened_file_and_separate_planes():
    grey, colour = ((picture * 4095).round().astype(np.uint16) for picture in (LEVELS, COLOURS))
    grey[-1, -1] = 65535
    assert_shows(load_image(tiff(grey)), LEVELS)
    for source in (Image.open(io.BytesIO(png(colour))), take(Image.open(io.BytesIO(png(colour))))):
        assert_shows(load_image(source), COLOURS)
    for compression in (None, "zlib"):
        with pytest.raises(ValueError, match="separate planes"):
            load_image(
                tiff(colour.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", compression=compression)
            )


@pytest.mark.parametrize("rows", [1, 8, 40])
@pytest.mark.parametrize("picture", [LEVELS, COLOURS], ids=["grey", "colour"])
def test_a_saturated_patch_blanks_no_picture(picture, rows):
    samples = (picture * 4095).round().astype(np.uint16)
    patched = np.concatenate([samples, np.full_like(samples[:rows], 65535)])
    for image in (load_image(png(np.atleast_3d(patched))), from_array(patched).convert("RGB")):
        assert_shows(np.asarray(image)[:64], picture)
        assert np.asarray(image)[64:].min() == 255


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(("fill", "dtype"), [(-9999, "f4"), (-3.4028235e38, "f4"), (-32768, "i2")])
def test_a_fill_for_missing_data_blanks_no_picture(fill, dtype, is_named):
    samples = np.vstack([LEVELS * 255, np.full((100, 96), fill)]).astype(dtype)
    image = np.asarray(load_image(tiff(samples, extratags=[(42113, "s", 0, str(fill))] if is_named else [])))
    assert_shows(image[:64], LEVELS)
    assert image[64:].max() == 0


def test_a_named_fill_is_missing_also_where_it_lies_near_the_data():
    samples = np.vstack([LEVELS * 255, np.full((8, 96), 300)]).astype("u2")
    image = np.asarray(load_image(tiff(samples, extratags=[(42113, "s", 0, "300")])))
    assert_shows(image, np.vstack([LEVELS, np.zeros((8, 96))]))


@pytest.mark.parametrize(("low", "high", "dtype"), [(7500, 8010, "u2"), (29000, 31000, "u2"), (291, 310, "f4")])
def test_a_narrow_band_of_levels_is_stretched(low, high, dtype):
    assert_shows(load_image(tiff((low + LEVELS * (high - low)).astype(dtype))), LEVELS)


def test_levels_fix_the_range_for_files_arrays_tiles_and_video(checkpoint, tmp_path):
    samples = (7000 + 500 * LEVELS).astype(np.uint16)
    (tmp_path / "a.tif").write_bytes(tiff(samples))
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.width, stream.height, stream.pix_fmt = 96, 64, "gray16le"
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(samples, "gray16le")), *stream.encode()])
    for levels, tile, expected in (
        (None, None, LEVELS),
        ((7000, 8000), None, LEVELS / 2),
        ((7000, 8000), 64, LEVELS / 2),
    ):
        detector = Detector.from_pretrained(checkpoint, levels=levels, tile=tile, threshold=0)
        sources = [tmp_path / "a.tif", samples, Image.open(tmp_path / "a.tif"), tmp_path / "a.mkv"]
        for result in list(detector(sources)):
            assert_shows(result.picture(), expected)
            assert result.scores == pytest.approx(detector(result.picture()).scores)
    with pytest.raises(ValueError, match="--levels"):
        Detector.from_pretrained(checkpoint, levels=(5, 5))


@pytest.mark.parametrize("highest", [0, 200])
def test_a_fourth_band_in_which_no_pixel_is_opaque_is_no_alpha(highest):
    bands = np.dstack([COLOURS * 255, LEVELS * highest]).round().astype(np.uint8)
    assert_shows(load_image(tiff(bands, photometric="rgb", extrasamples=["unassalpha"])), COLOURS)
    assert_shows(load_image(from_array(bands)), COLOURS)


def test_bands_that_cannot_be_read_are_named():
    samples = (COLOURS * 65535).astype(np.uint16)
    with pytest.raises(ValueError, match="TIFF with 3 bands of 16 bits"):
        load_image(tiff(samples, photometric="minisblack", planarconfig="contig"))


def test_opencvs_order_of_colours(checkpoint):
    pixels = (COLOURS * 255).round().astype(np.uint8)
    assert_shows(Detector.from_pretrained(checkpoint)(pixels[..., ::-1], bgr=True).picture(), COLOURS)
    detector = Detector.from_pretrained(checkpoint, bgr=True)
    for result in detector([pixels[..., ::-1], Image.fromarray(pixels)]):
        assert_shows(result.picture(), COLOURS)


@pytest.mark.parametrize(("white", "dtype"), [(4095, "u2"), (1, "f4")])
@pytest.mark.parametrize("is_dark", [False, True])
def test_a_small_object_counts_where_hot_pixels_do_not(white, dtype, is_dark):
    draw = np.random.default_rng(0)
    picture = draw.normal(0.05, 0.003, (512, 512))
    picture[100:112, 100:112] = draw.uniform(0.6, 0.9, (12, 12))
    picture = 1 - picture if is_dark else picture
    samples = (picture * white).astype(dtype)
    samples[300:500:20, 300:500:20] = draw.uniform(8, 15, (10, 10)) * white
    assert_shows(np.asarray(load_image(tiff(samples)))[:300], picture[:300])
