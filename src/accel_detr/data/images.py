"""Turns a file or URL into the upright RGB picture that a viewer would show."""

import http.client
import io
import os
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from accel_detr.errors import InputError, one_line

DOWNLOAD_LIMIT_BYTES = 200 * 2**20
DOWNLOAD_LIMIT_SECONDS = 30.0


def load_image(source: str | os.PathLike[str]) -> Image.Image:
    name = os.fspath(source)
    is_url = name.lower().startswith(("http://", "https://"))
    try:
        with Image.open(_download(name) if is_url else Path(name).expanduser()) as image:
            return _to_rgb(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"Image {name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name one image in it.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image that Pillow can read. Save it as JPEG or PNG.") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"Image {name} is too large ({one_line(error)}). Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three
        raise InputError(f"Cannot read image {name} ({one_line(error)}). Check that the file is whole.") from None


def _download(url: str) -> io.BytesIO:
    deadline = time.monotonic() + DOWNLOAD_LIMIT_SECONDS
    body = io.BytesIO()
    try:
        # URLs copied from a browser's address bar have spaces and other scripts unescaped.
        escaped = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(escaped, headers={"User-Agent": "accel-detr"})
        with urllib.request.urlopen(request, timeout=DOWNLOAD_LIMIT_SECONDS) as response:
            while chunk := response.read1(2**20):
                body.write(chunk)
                if body.tell() > DOWNLOAD_LIMIT_BYTES:
                    raise OSError(f"it is larger than {DOWNLOAD_LIMIT_BYTES / 2**20:g} MB")
                if time.monotonic() > deadline:
                    raise OSError(f"it took more than {DOWNLOAD_LIMIT_SECONDS:g} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url} ({one_line(error)}). Check the URL and the network, or use a local file."
        ) from None
    return body


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit(image)
    if image.has_transparency_data:  # transparent pixels often hide black or noise
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def _to_8_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    peak = float(pixels.max())
    usual_whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((level for level in usual_whites if peak <= level), peak)
    return Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))
