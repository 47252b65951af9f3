"""What a TIFF's tags say that Pillow does not act on."""

import contextlib
from typing import IO, Any

from PIL import TiffImagePlugin

from accel_detr.errors import InputError

MOST_PAGES = 10_000
_SUBFILE_TYPE, _BITS, _BANDS, _NO_DATA = 254, 258, 277, 42113
#: Bits of the subfile's type: a smaller copy of another picture in the file, and a mask for one.
_IS_NO_PAGE = 0b101


def page_places(image: Any, name: str) -> list[int]:
    """Return the places of the pages among a TIFF's pictures."""
    places = [0] if is_page(image) else []
    for place in range(1, MOST_PAGES + 1):
        try:
            image.seek(place)
        except EOFError:
            break
        except Exception:  # Pillow cannot set up every picture, such as a mask, but has read its tags by then
            if image.tell() != place:  # the file is damaged here, and this page gets the error
                places.append(place)
                break
        if is_page(image):
            places.append(place)
    else:
        raise InputError(f"{name} has more than {MOST_PAGES:,} pages. Split it.")
    return places or [0]


def is_page(image: Any) -> bool:
    kind = image.tag_v2.get(_SUBFILE_TYPE, 0)
    return not (isinstance(kind, int) and kind & _IS_NO_PAGE)


def no_data_value(image: Any) -> float | None:
    """Return the value that GDAL has filled in where it had none."""
    try:
        return float(image.tag_v2[_NO_DATA].strip("\0"))
    except (AttributeError, KeyError, ValueError):
        return None


def bands_of(file: IO[bytes]) -> str | None:
    """Describe the bands of a TIFF that has several."""
    with contextlib.suppress(Exception):  # it may be anything
        file.seek(0)
        header = file.read(8)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header + file.read(8) if header[2] == 43 else header)
        file.seek(tags.next)
        tags.load(file)
        if tags[_BANDS] > 1:
            return f"{tags[_BANDS]} bands of {tags[_BITS][0]} bits"
    return None
