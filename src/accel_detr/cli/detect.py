"""`accel-detr detect`."""

import argparse
import sys
import time
from typing import Any

from accel_detr.cli import detector_options
from accel_detr.cli.arguments import at_least, class_names, probability, user_path
from accel_detr.cli.startup import lasting_objects
from accel_detr.common.text import printable

SOME_IMAGES_FAILED = 3


def register(commands: Any) -> None:
    summary = "find objects in pictures and videos"
    parser = commands.add_parser("detect", help=summary, description=summary)
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an image, video, folder, glob, URL, camera:0, or .txt list of them; - reads a list",
    )
    add("--output", "-o", type=user_path, help="a .jsonl, .csv or .json (COCO results) file (default: print a table)")
    add("--threshold", type=probability, help="lowest score to keep (default: 0.5, or 0.3 with text prompts)")
    add("--classes", "--text", nargs="+", metavar="NAME", help="classes to keep; for Grounding DINO, phrases to find")
    add("--save-images", type=user_path, metavar="DIR", help="save each picture with its boxes")
    add("--save-crops", type=user_path, metavar="DIR", help="save each object as a picture")
    add("--crop-margin", type=at_least(0), default=0, metavar="PIXELS", help="around each crop (default: 0)")
    add("--save-dataset", type=user_path, metavar="DIR", help="save the pictures and boxes as labels to correct")
    add("--dataset-format", choices=("coco", "yolo", "voc"), default="coco", help="default: %(default)s")
    add = parser.add_argument_group("video").add_argument
    add("--videos", action="store_true", help="also take the videos in folders")
    add("--live", action="store_true", help="take http URLs for live streams")
    add("--stride", type=at_least(1), default=1, metavar="N", help="take every Nth frame")
    add("--duration", type=float, metavar="SECONDS", help="leave each video or stream after this time")
    add("--track", action="store_true", help="give each object a track_id")
    add("--save-video", type=user_path, metavar="PATH", help="an .mp4 file with the boxes, or a folder for several")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="complete the run that wrote --output")
    existing.add_argument("--overwrite", action="store_true", help="replace an existing output")
    detector_options.add_to(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    with lasting_objects():
        from accel_detr.checkpoints.loading import files_of, fingerprint
        from accel_detr.detection.videos import VideoOptions
        from accel_detr.jobs import ranks
        from accel_detr.jobs.detect import DetectJob
        from accel_detr.jobs.prelabelling import DatasetWriter

    names = class_names(arguments.classes)
    classes = names[0] if names and len(names) == 1 else names  # "a cat. a dog." is then split too
    settings = {f"--{name}": getattr(arguments, name) for name in ("threshold", "size", "buckets", "tile", "duration")}
    settings |= {
        "--precision": detector_options.resolved_precision(arguments),
        "--model": fingerprint(arguments.model),
        "--classes": classes,
        "--save-images": bool(arguments.save_images),
        # Unset at their defaults, as in a run from before these flags.
        "--stride": None if arguments.stride == 1 else arguments.stride,
        "--crop-margin": arguments.crop_margin or None,
        "--track": arguments.track or None,
        "--save-video": bool(arguments.save_video) or None,
        "--save-crops": bool(arguments.save_crops) or None,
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
        arguments.videos,
        arguments.live,
        VideoOptions(arguments.stride, arguments.track, arguments.duration),
        arguments.save_video,
        arguments.save_crops,
        arguments.crop_margin,
        arguments.save_dataset and DatasetWriter(arguments.save_dataset, arguments.dataset_format),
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
    counts = f"Images: {summary.images}{earlier}. " * bool(summary.images or not summary.frames)
    counts += f"Frames: {summary.frames}. " * bool(summary.frames)
    counts += f"Dropped to keep up: {summary.dropped}. " * bool(summary.dropped)
    counts += f"Detections: {summary.detections}. Failed: {summary.failures}."
    if arguments.track:
        tracks = ", ".join(f"{name} {count}" for name, count in summary.tracks().most_common())
        lines.append(printable(f"Tracks: {tracks or 'none'}."))
    files = [
        str(path) for path in (arguments.output, arguments.save_video, arguments.save_dataset) if path and path.exists()
    ]
    written = f" Wrote {' and '.join(files)}." if files else ""
    print(*lines, f"{counts} Took {time.perf_counter() - start:.1f} s.{written}", sep="\n", file=sys.stderr)
    return SOME_IMAGES_FAILED if summary.failures else 0


def _print_rows(record: dict[str, Any]) -> None:
    if "error" in record:
        print(f"{printable(record['image'])}\n  error: {printable(record['error'])}", flush=True)
        return
    when = f", frame {record['frame']} at {record['time']:.2f} s" if "frame" in record else ""
    lines = [f"{printable(record['image'])} ({record['width']}x{record['height']}){when}"]
    lines.append(
        f"  {'label':<20}{'score':>6}{'left':>9}{'top':>9}{'right':>9}{'bottom':>9}"
        if record["detections"]
        else "  nothing found"
    )
    for found in record["detections"]:
        lines.append(
            f"  {printable(found['label']):<20}{found['score']:6.3f}"
            + "".join(f"{x:9.1f}" for x in found["box"])
            + (f"  #{found['track_id']}" if found.get("track_id") else "")
        )
    print(*lines, sep="\n", flush=True)
