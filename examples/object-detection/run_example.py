#!/usr/bin/env python
"""Detect objects in one photo and time the model. Takes the flags of optimum-habana's example of the same name."""

import argparse
import importlib.util
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from PIL import Image

import accel_detr
from accel_detr import AccelDetrError

COCO_CATS = "http://images.cocodataset.org/val2017/000000039769.jpg"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model_name_or_path", default="facebook/detr-resnet-50", help="hub name or folder (default: %(default)s)")
    add("--image_path", help="file or URL (default: a sample photo from scikit-image)")
    add("--use_hpu_graphs", action="store_true", help="replay recorded graphs, where the backend has them")
    add("--bf16", action="store_true", help="run in bf16, where there is hardware for it")
    add("--detect_threshold", type=float, default=0.9, help="lowest score to keep (default: %(default)s)")
    add("--print_result", action="store_true", help="print the detections")
    add("--warmup", type=int, default=3, help="untimed calls (default: %(default)s)")
    add("--n_iterations", type=int, default=10, help="timed calls (default: %(default)s)")
    add("--backend", default="auto", help="a name from `accel-detr doctor` (default: %(default)s)")
    add("--save_image", type=Path, metavar="FILE", help="save the picture with its boxes")
    add("--allow_pickle", action="store_true", help="accept weights in pytorch_model.bin")
    args = parser.parse_args()
    if not 0 <= args.detect_threshold <= 1:
        parser.error("--detect_threshold must be between 0 and 1")
    if args.warmup < 0 or args.n_iterations < 1:
        parser.error("--warmup must be 0 or more, and --n_iterations 1 or more")
    return args


def sample_photo() -> str:
    skimage = importlib.util.find_spec("skimage")
    photo = Path(skimage.origin).parent / "data" / "coffee.png" if skimage and skimage.origin else None
    return str(photo) if photo and photo.is_file() else COCO_CATS


def check_destination(destination: Path, source: str) -> None:
    if Image.registered_extensions().get(destination.suffix.lower()) not in Image.SAVE:
        raise AccelDetrError(f"Cannot tell a picture format from --save_image {destination}. End it in .jpg or .png.")
    if not destination.parent.is_dir():
        raise AccelDetrError(f"The folder of --save_image {destination} does not exist. Create it first.")
    source = os.path.expanduser(source)
    if destination.exists() and os.path.exists(source) and destination.samefile(source):
        raise AccelDetrError(f"--save_image {destination} would overwrite the input. Choose another name.")


def describe_run(model: Any, args: argparse.Namespace) -> str:
    report = accel_detr.explain(model)
    flags = {"--use_hpu_graphs": (args.use_hpu_graphs, "graphs"), "--bf16": (args.bf16, "bf16")}
    outcomes = [
        f"{flag} is off: {report.declined[option]}." if option in report.declined else f"{flag} is on."
        for flag, (given, option) in flags.items()
        if given
    ]
    headline = f"Backend: {report.backend} on {report.device}, {report.precision}, {report.mode}."
    return "\n".join(filter(None, [" ".join([headline, *report.limitations]), " ".join(outcomes)]))


def load(args: argparse.Namespace) -> "accel_detr.Detector":
    """Return a detector with the optimized model."""
    if args.use_hpu_graphs:
        accel_detr.prefer_lazy()  # before anything imports torch
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", accel_detr.Notice)  # describe_run says the same in terms of the flags
        detector = accel_detr.Detector.from_pretrained(
            args.model_name_or_path,
            backend=args.backend,
            precision="bf16" if args.bf16 else "fp32",
            graphs=args.use_hpu_graphs,
            allow_pickle=args.allow_pickle,
            threshold=args.detect_threshold,
            buckets=False,
            keep_images=True,
        )
    if hasattr(detector.model.config, "text_config"):
        raise AccelDetrError(f"{args.model_name_or_path} is not a detector that works from an image alone.")
    return detector


def time_calls(model: Any, inputs: Any, count: int) -> tuple[Any, list[float]]:
    """Return the model's outputs, and the seconds that each call took."""
    import torch

    seconds = []
    with torch.no_grad():
        for _ in range(count):
            start = time.perf_counter()
            outputs = model(**inputs)
            outputs.logits.cpu()  # waits for the device
            seconds.append(time.perf_counter() - start)
    return outputs, seconds


def main(args: argparse.Namespace) -> None:
    source = args.image_path or sample_photo()
    if "://" not in source and not os.path.isfile(os.path.expanduser(source)):
        raise AccelDetrError(f"Image {source} does not exist, or is no file. Check the path.")
    if args.save_image:
        check_destination(args.save_image, source)

    detector = load(args)
    result = detector(source)
    if isinstance(result, list):
        raise AccelDetrError(f"{result[0].image} has several pictures. Pass one.")
    model, processor, image = detector.model, detector.processor, result.picture()
    print(describe_run(model, args), flush=True)

    inputs = processor(images=image, return_tensors="pt").to(model.device)
    outputs, seconds = time_calls(model, inputs, args.warmup + args.n_iterations)
    if args.print_result:
        (found,) = processor.post_process_object_detection(
            outputs, args.detect_threshold, [(image.height, image.width)]
        )
        for label_id, score, box in zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True):
            label, corners = model.config.id2label[label_id], [round(x, 2) for x in box]
            print(f"Detected {label} with confidence {round(score, 3)} at location {corners}")
        if not len(found["scores"]):
            print(f"Nothing scored above --detect_threshold {args.detect_threshold}.")

    total_ms = 1000 * sum(seconds[args.warmup :])
    stats = [
        f"Total latency (ms): {total_ms} (for n_iterations={args.n_iterations}) ",
        f"Average latency (ms): {total_ms / args.n_iterations} (per iteration) ",
    ]
    rule = "-" * max(map(len, stats))
    print("", "Stats:", rule, *stats, rule, sep="\n")

    if args.save_image:
        try:
            result.draw().save(args.save_image)
        except (OSError, ValueError) as error:
            raise AccelDetrError(f"Cannot write {args.save_image} ({error}). Choose another place.") from error


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except AccelDetrError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)
