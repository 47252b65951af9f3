"""Matches the names of classes across data sets."""

import re
import unicodedata
from collections.abc import Mapping

# Pascal VOC's, Darknet's and Open Images' spellings of COCO's classes.
_SPELLINGS = {
    "aeroplane": "airplane",
    "doughnut": "donut",
    "hairdryer": "hairdrier",
    "microwaveoven": "microwave",
    "mobilephone": "cellphone",
    "motorbike": "motorcycle",
    "computerkeyboard": "keyboard",
    "computermouse": "mouse",
    "fridge": "refrigerator",
    "houseplant": "pottedplant",
    "remotecontrol": "remote",
    "sofa": "couch",
    "television": "tv",
    "tvmonitor": "tv",
}


def canonical(name: str) -> str:
    plain = re.sub(r"[\s_\-/]+", "", unicodedata.normalize("NFKC", name).casefold())
    return _SPELLINGS.get(plain, plain)


def ids_named(name: str, names: Mapping[int, str]) -> list[int]:
    """Return the ids with exactly this name, or failing that with another spelling of it."""
    exact = [number for number, other in names.items() if other == name]
    return exact or [number for number, other in names.items() if canonical(other) == canonical(name)]
