"""Pictures of any depth show what an 8-bit one shows, to `detect` and to `train`."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from accel_detr import Detector
from accel_detr.data.images import load_image
from accel_detr.data.labels.dataset import LabelledImage, LabelledSet
from accel_detr.data.pixels import from_array
from accel_detr.detection.preparing import prepare, take
from accel_detr.training.samples import Samples
from accel_detr.training.schedule import Draw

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
    samples = Samples(LabelledSet([], [LabelledImage(str(path), (96, 64))], []), settings, "none")
    learnt = samples[Draw(0, (96, 64), 0)]["pixel_values"].permute(1, 2, 0)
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
