"""Writes a report as one HTML page that needs nothing else, and as JSON."""

import base64
import io
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from accel_detr.common.text import one_plain_line
from accel_detr.errors import InputError
from accel_detr.evaluation.report.figures import figures_of
from accel_detr.evaluation.report.mistakes import Kind, Mistakes
from accel_detr.evaluation.result import Evaluation, Scored
from accel_detr.labels.formats import Location
from accel_detr.media.images import load_image, read_picture
from accel_detr.runs.files import replacing_alone, writing

PAGE, FIGURES = "report.html", "report.json"
_MARK = b"accel_detr_report"
# These bound the page's size.
_PICTURES, _BOXES_IN_A_PICTURE, _CLASSES_IN_THE_MATRIX, _CURVES = 24, 300, 100, 2000
_PICTURE_SIDE, _CROP_SIDE = 640, 256


def report_folder(location: Location | None) -> Path | None:
    """Return the folder for a report, once it is known to be usable, or None if no report is wanted."""
    if location is None:
        return None
    folder = Path(location).expanduser()
    _check_folder(folder)
    return folder


def _check_folder(folder: Path) -> None:
    """Create the report's folder, and refuse it if anything but an earlier report would be replaced.

    Call it before the work begins.
    """
    with writing(folder, resumable=False):
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(os.path.lexists, (folder / PAGE, folder / FIGURES)):
            with path.open("rb") if path.is_file() else io.BytesIO() as file:
                if _MARK not in file.read(300):
                    raise InputError(f"{path} exists, and is not a report of ours. Move it, or choose another folder.")


def write_report(evaluation: Evaluation, folder: Path, title: str) -> dict[str, Any]:
    """Write the report as HTML and JSON, and return its figures. `evaluation` must have kept its detections."""
    import jinja2

    scored = evaluation.detections
    if scored is None:
        raise InputError("A report needs the detections. Evaluate with keep_detections=True.")
    mistakes = Mistakes.of(scored)
    figures: dict[str, Any] = figures_of(evaluation, scored, mistakes) | {"title": title}
    templates = jinja2.Environment(autoescape=True, finalize=_as_text, trim_blocks=True, lstrip_blocks=True)
    template = templates.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        **figures,
        curves=sorted(figures["classes"].items(), key=lambda item: item[1]["AP50"])[:_CURVES],
        matrix=_matrix(figures),
        pictures=list(_pictures(scored, mistakes, figures)),
        crops=list(filter(None, map(_crop, figures["unlabelled"][:_PICTURES]))),
        line=_line,
        name_of=os.path.basename,
    )
    for name, text in ((FIGURES, json.dumps(figures)), (PAGE, page)):
        with replacing_alone(folder / name) as scratch:
            scratch.write_text(text, "utf-8")
    return figures


def _as_text(value: Any) -> Any:
    if type(value) is not str or value.startswith("data:image/jpeg;"):
        return value
    return one_plain_line(value if len(value) <= 1000 else f"{value[:1000]}...")


def _line(values: Sequence[float], start: float = 0) -> str:
    """Return the values as the points of an SVG line, in a square of side 100."""
    return " ".join(f"{start + index:g},{100 - 100 * value:.3g}" for index, value in enumerate(values))


def _matrix(figures: dict[str, Any]) -> dict[str, Any]:
    counts = {(cell["label"], cell["detected"]): cell["count"] for cell in figures["confusion"]}
    totals: Counter[str | None] = Counter()
    for (label, _), count in counts.items():
        totals[label] += count
    largest = set(sorted(figures["classes"], key=lambda name: -totals[name])[:_CLASSES_IN_THE_MATRIX])
    confused = sorted(((n, *pair) for pair, n in counts.items() if all(pair) and pair[0] != pair[1]), reverse=True)
    names = [name for name in figures["classes"] if name in largest]
    return {"names": [*names, None], "counts": counts, "totals": totals, "confused": confused[:5]}


def _pictures(scored: Scored, mistakes: Mistakes, figures: dict[str, Any]) -> Iterator[dict[str, Any]]:
    kept, names = mistakes.above(figures["best"]["threshold"]), scored.dataset.classes
    is_found = mistakes.found_by(kept)
    for entry in figures["worst_images"][:_PICTURES]:
        place = entry["place"]
        labels = [
            ("label" if is_found[i] else "missed", mistakes.labels["box"][i], names[mistakes.labels["category"][i]], "")
            for i in np.flatnonzero(mistakes.labels["image"] == place)[:_BOXES_IN_A_PICTURE]
        ]
        detections = [
            (
                "wrong" if row["kind"] else "right",
                row["box"],
                names[row["category"]],
                f" {row['score']:.2f}, {Kind(row['kind']).name.lower().replace('_', ' ')}",
            )
            for row in kept[kept["image"] == place][:_BOXES_IN_A_PICTURE]
        ]
        try:
            image, size, _ = read_picture(entry["image"], _fitted)
        except InputError:  # scoring a file of predictions has not needed its pixels
            continue
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        boxes = [
            {"style": style, "frame": _frame(box, (0, 0, *size)), "name": name[:60], "detail": detail}
            for style, box, name, detail in (*labels, *detections)
        ]
        yield entry | {"source": _embedded(image), "boxes": boxes}


def _fitted(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1, _PICTURE_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _crop(found: dict[str, Any]) -> dict[str, Any] | None:
    try:
        image = load_image(found["image"])
    except InputError:
        return None
    left, top, right, bottom = found["box"]
    reach = max(32, 0.8 * max(right - left, bottom - top))
    x, y = np.clip([(left + right) / 2, (top + bottom) / 2], 0, image.size)
    region = tuple(
        np.clip([x - reach, y - reach, x + reach, y + reach], 0, image.size * 2).round().astype(int).tolist()
    )
    image = image.crop(region)
    image.thumbnail((_CROP_SIDE, _CROP_SIDE))
    return found | {"source": _embedded(image), "frame": _frame(found["box"], region)}


def _frame(box: Any, region: Sequence[float]) -> str:
    """Return the CSS that places a box on a picture of the region."""
    left, top, right, bottom = (
        100 * min(max((box[i] - region[i % 2]) / (region[i % 2 + 2] - region[i % 2]), 0), 1) for i in range(4)
    )
    return f"left:{left:.1f}%;top:{top:.1f}%;width:{right - left:.1f}%;height:{bottom - top:.1f}%"


def _embedded(image: Any) -> str:
    image.info.clear()
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getbuffer()).decode()}"
