"""`accel-detr detect`."""

import argparse
import sys
import time
from typing import Any

from accel_detr.cli import detector_options
from accel_detr.cli.arguments import class_names, probability, user_path
from accel_detr.common.text import printable

SOME_IMAGES_FAILED = 3


def register(commands: Any) -> None:
    summary = "find objects in files, folders or URLs"
    parser = commands.add_parser("detect", help=summary, description=summary)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an image, folder, glob, URL or .txt list of them; - reads a list")
    add("--output", "-o", type=user_path, help="a .jsonl, .csv or .json (COCO results) file (default: print a table)")
    add("--threshold", type=probability, help="lowest score to keep (default: 0.5, or 0.3 with text prompts)")
    add("--classes", "--text", nargs="+", metavar="NAME", help="classes to keep; for Grounding DINO, phrases to find")
    add("--save-images", type=user_path, metavar="DIR", help="save each picture with its boxes")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="complete the run that wrote --output")
    existing.add_argument("--overwrite", action="store_true", help="replace an existing output")
    detector_options.add_to(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from accel_detr.checkpoints.loading import files_of, fingerprint
    from accel_detr.jobs import ranks
    from accel_detr.jobs.detect import DetectJob

    start = time.perf_counter()
    names = class_names(arguments.classes)
    classes = names[0] if names and len(names) == 1 else names  # "a cat. a dog." is then split too
    settings = {f"--{name}": getattr(arguments, name) for name in ("threshold", "size", "buckets")}
    settings |= {
        "--precision": detector_options.resolved_precision(arguments),
        "--model": fingerprint(arguments.model),
        "--classes": classes,
        "--save-images": bool(arguments.save_images),
    }
    job = DetectJob(
        arguments.sources,
        lambda: detector_options.load(arguments, threshold=arguments.threshold, classes=classes),
        settings,
        arguments.output,
        arguments.save_images,
        arguments.resume,
        arguments.overwrite,
        not arguments.quiet,
        files_of(arguments.model),
    )
    try:
        summary = job.run(None if arguments.output else _print_rows)
    except KeyboardInterrupt:
        if arguments.output:
            print("Stopped. The same command with --resume finishes the run.", file=sys.stderr)
        raise
    ranks.leave()
    if summary is None:
        return 0

    lines = [f"error: {printable(error)}" for error in summary.first_errors if arguments.output]
    earlier = f" ({summary.resumed} of them earlier)" if summary.resumed else ""
    counts = f"Images: {summary.images}{earlier}. Detections: {summary.detections}. Failed: {summary.failures}."
    written = f" Wrote {arguments.output}." if arguments.output else ""
    print(*lines, f"{counts} Took {time.perf_counter() - start:.1f} s.{written}", sep="\n", file=sys.stderr)
    return SOME_IMAGES_FAILED if summary.failures else 0


def _print_rows(record: dict[str, Any]) -> None:
    if "error" in record:
        print(f"{printable(record['image'])}\n  error: {printable(record['error'])}", flush=True)
        return
    lines = [f"{printable(record['image'])} ({record['width']}x{record['height']})"]
    lines.append(
        f"  {'label':<20}{'score':>6}{'left':>9}{'top':>9}{'right':>9}{'bottom':>9}"
        if record["detections"]
        else "  nothing found"
    )
    for found in record["detections"]:
        lines.append(
            f"  {printable(found['label']):<20}{found['score']:6.3f}" + "".join(f"{x:9.1f}" for x in found["box"])
        )
    print(*lines, sep="\n", flush=True)
