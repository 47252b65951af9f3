"""Argument types that the commands and examples share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel_detr.errors import InputError

DEFAULT_MODEL = "facebook/detr-resnet-50"
DATA_HELP = "a COCO, YOLO or Pascal VOC folder, a data.yaml, or a Hugging Face data set"
PRECISIONS = ("fp32", "bf16", "fp16", "int8", "auto")


def at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not re.fullmatch(r"\d+", text.strip()) or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {minimum} or more")
        return int(text)

    return count


def probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1")
    return float(text)


def image_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?:\s*[xX\u00d7,]\s*([1-9]\d*))?", text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 800x1066 (height x width) or 640")
    return int(match[1]), int(match[2] or match[1])


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def class_names(texts: list[str] | None) -> list[str] | None:
    """Of --classes, whose names may be separated by spaces or by commas."""
    if texts is None:
        return None
    if not (names := [name.strip() for text in texts for name in text.split(",") if name.strip()]):
        raise InputError("--classes names no class. Name one, or leave the flag out for all.")
    return names


def add_label_options(add: Callable[..., Any]) -> None:
    """Those that `eval` and `train` share."""
    add(
        "--crowds",
        choices=("auto", "regions", "objects"),
        help="what iscrowd marks (default: regions, but not in CVAT's masks)",
    )
    add("--max-detections", type=at_least(11), metavar="N", help="how many of a class count in an image (default: 100)")
    add(
        "--box-format",
        choices=("xywh", "xyxy", "cxcywh", "yxyx"),
        help="of a Hugging Face data set whose boxes do not show it",
    )
