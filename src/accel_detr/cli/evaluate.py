"""`accel-detr eval`."""

import argparse
import json
import warnings
from typing import TYPE_CHECKING, Any

from accel_detr.cli import detector_options
from accel_detr.cli.arguments import user_path
from accel_detr.cli.text import printable

if TYPE_CHECKING:
    from accel_detr.jobs.evaluate import Evaluation


def register(commands: Any) -> None:
    summary = "measure COCO metrics on a labelled set"
    parser = commands.add_parser("eval", help=summary, description=summary)
    add = parser.add_argument
    add("--annotations", type=user_path, required=True, metavar="FILE", help="boxes in COCO's JSON format")
    add("--images", type=user_path, metavar="DIR", help="default: the folder of --annotations")
    add("--map", type=_pair, nargs="+", action="extend", default=[], metavar="YOURS=MODELS", help="match these classes")
    add("--json", action="store_true", help="print JSON")
    detector_options.add_to(parser)
    parser.set_defaults(run=run)


def _pair(text: str) -> tuple[str, str]:
    ours, _, models = text.partition("=")
    if not ours or not models:
        raise argparse.ArgumentTypeError(f"{text!r} is not a pair of names such as kitten=cat")
    return ours.strip(), models.strip()


def run(arguments: argparse.Namespace) -> int:
    from accel_detr.data.labels.coco import read_coco

    dataset = read_coco(arguments.annotations, arguments.images)  # before torch, so that a fault shows at once
    if dataset.adjustments:
        warnings.warn(f"{dataset.adjustments[0]} (images adjusted: {len(dataset.adjustments)}).", stacklevel=1)

    from accel_detr.jobs import ranks
    from accel_detr.jobs.evaluate import evaluate

    result = evaluate(
        detector_options.load(arguments), dataset, class_map=dict(arguments.map), progress=not arguments.quiet
    )
    if ranks.Ranks().is_first:
        print(json.dumps(result.to_dict(), indent=2) if arguments.json else _table(result))
    ranks.leave()
    return 0


def _table(result: "Evaluation") -> str:
    def cell(value: float | None) -> str:
        return f"{'-':>8}" if value is None else f"{value:8.4f}"

    width = 2 + max(map(len, ["class", *result.per_class]))
    lines = [f"{'class':<{width}}{'boxes':>6}{'AP':>8}{'AP50':>8}{'AP75':>8}"]
    for name, row in result.per_class.items():
        lines.append(
            f"{printable(name):<{width}}{row['boxes']:6}" + "".join(cell(row[key]) for key in ("AP", "AP50", "AP75"))
        )
    lines += ["", f"Images: {result.images}. Classes: {len(result.per_class)}."]
    lines += ["".join(f"{name:>8}" for name in result.metrics), "".join(map(cell, result.metrics.values()))]
    if result.renamed_classes:
        lines.append(
            printable("Matched: " + ", ".join(f"{ours} = {models}" for ours, models in result.renamed_classes.items()))
        )
    if result.unmapped_classes:
        names = ", ".join(f"{name} ({count} boxes)" for name, count in result.unmapped_classes.items())
        lines.append(printable(f"Left out, because the model has no such class (see --map): {names}"))
    return "\n".join(lines)
