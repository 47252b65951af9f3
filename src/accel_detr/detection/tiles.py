"""Runs a detector over the overlapping tiles of a large picture, and over the picture as a whole."""

import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from accel_detr.data.download import Fetched, is_url
from accel_detr.data.images import Size, load_image
from accel_detr.detection.merging import Region, merge
from accel_detr.detection.results import Detections
from accel_detr.detection.streams import map_in_threads
from accel_detr.errors import InputError

#: The least share of a tile that its neighbour also has.
OVERLAP = 0.2
MOST_TILES = 10_000


class _Plan(NamedTuple):
    name: str | None
    source: Any
    regions: list[Region]


def regions_of(size: Size, tile: int) -> list[Region]:
    """The whole picture comes last. Tiles are spread evenly and have one size, so that they share batches."""

    def starts(side: int) -> list[int]:
        count = max(0, math.ceil((side - tile) / (tile * (1 - OVERLAP)))) + 1
        return np.linspace(0, max(0, side - tile), count).round().astype(int).tolist()

    (width, height), (xs, ys) = size, map(starts, size)
    if len(xs) * len(ys) > MOST_TILES:
        raise InputError(
            f"A picture of {width}x{height} has more than {MOST_TILES:,} tiles of {tile} pixels. Raise --tile."
        )
    tiles = [(x, y, min(x + tile, width), min(y + tile, height)) for y in ys for x in xs]
    return list(dict.fromkeys([*tiles, (0, 0, width, height)]))


def detect_in_tiles(
    sources: Iterable[Any], tile: int, detect: Callable[[Iterable[Any]], Iterator[Detections]]
) -> Iterator[Detections]:
    """`detect` gives all of the model's boxes for each picture, or passes an error on."""
    plans: deque[_Plan] = deque()

    def decoded(source: Any) -> tuple[_Plan, Image.Image | InputError]:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        try:
            if isinstance(source, InputError):
                raise source
            source = Fetched.of(name) if name and is_url(name) else source
            image = load_image(source)
            return _Plan(name, source, regions_of(image.size, tile)), image
        except InputError as error:
            return _Plan(name, None, [(0, 0, 0, 0)]), error

    def pieces() -> Iterator[Any]:
        for plan, image in map_in_threads(decoded, sources, 1, ahead=1):
            plans.append(plan)
            if isinstance(image, Image.Image):
                yield from map(image.crop, plan.regions[:-1])
            yield image

    parts: list[Detections] = []
    for part in detect(pieces()):
        part.source = None
        parts.append(part)
        if len(parts) == len(plans[0].regions):
            yield _joined(plans.popleft(), parts)
            parts = []


def _joined(plan: _Plan, parts: list[Detections]) -> Detections:
    if error := next((part.error for part in parts if part.error), None):
        return Detections(plan.name, error=error)
    result = merge(parts, plan.regions) if len(parts) > 1 else parts[0]
    result.image, result.source = plan.name, plan.source
    result.timings = dict(sum((Counter(part.timings) for part in parts), Counter()))
    return result
