#!/usr/bin/env python
"""Detect objects in one photo and time the model. Takes the flags of optimum-habana's example of the same name."""

import argparse
import importlib.util
import os
import time
import warnings
from pathlib import Path
from typing import Any

from PIL import Image

import accel_detr
from accel_detr.cli.arguments import at_least, probability
from accel_detr.cli.main import run_plainly
from accel_detr.errors import InputError, one_line
from accel_detr.hpu.mode import prefer_lazy
from accel_detr.media.drawing import Detection, draw_detections
from accel_detr.media.images import load_image

COCO_CATS = "http://images.cocodataset.org/val2017/000000039769.jpg"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model_name_or_path", default="facebook/detr-resnet-50", help="hub name or folder (default: %(default)s)")
    add("--image_path", help="file or URL (default: a sample photo from scikit-image)")
    add("--use_hpu_graphs", action="store_true", help="replay recorded graphs, where the backend has them")
    add("--bf16", action="store_true", help="run in bf16, where there is hardware for it")
    add("--detect_threshold", type=probability, default=0.9, help="lowest score to keep (default: %(default)s)")
    add("--print_result", action="store_true", help="print the detections")
    add("--warmup", type=at_least(0), default=3, help="untimed calls (default: %(default)s)")
    add("--n_iterations", type=at_least(1), default=10, help="timed calls (default: %(default)s)")
    add("--backend", default="auto", help="a name from `accel-detr doctor` (default: %(default)s)")
    add("--save_image", type=Path, metavar="FILE", help="save the picture with its boxes")
    add("--allow_pickle", action="store_true", help="accept weights in pytorch_model.bin")
    return parser.parse_args()


def sample_photo() -> str:
    skimage = importlib.util.find_spec("skimage")
    photo = Path(skimage.origin).parent / "data" / "coffee.png" if skimage and skimage.origin else None
    return str(photo) if photo and photo.is_file() else COCO_CATS


def check_destination(destination: Path, source: str) -> None:
    if Image.registered_extensions().get(destination.suffix.lower()) not in Image.SAVE:
        raise InputError(f"Cannot tell a picture format from --save_image {destination}. End it in .jpg or .png.")
    if not destination.parent.is_dir():
        raise InputError(f"The folder of --save_image {destination} does not exist. Create it first.")
    source = os.path.expanduser(source)
    if destination.exists() and os.path.exists(source) and destination.samefile(source):
        raise InputError(f"--save_image {destination} would overwrite the input. Choose another name.")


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


def main(args: argparse.Namespace) -> int:
    source = args.image_path or sample_photo()
    image = load_image(source)
    if args.save_image:
        check_destination(args.save_image, source)

    if args.use_hpu_graphs:
        prefer_lazy()

    # These take seconds to import, so a wrong path is reported first.
    import torch

    from accel_detr import registry
    from accel_detr.checkpoints.loading import load_model, load_processor

    registry.select(args.backend, torch.device("cpu"))  # refuse a wrong backend before any download
    model = load_model(args.model_name_or_path, args.allow_pickle)
    processor = load_processor(args.model_name_or_path)
    needs_text = hasattr(model.config, "text_config")
    if needs_text or not hasattr(processor, "post_process_object_detection") or type(model).__name__.endswith("Model"):
        raise InputError(f"{args.model_name_or_path} is not a detector that works from an image alone.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", accel_detr.Notice)  # describe_run says the same in terms of the flags
        accel_detr.optimize(model, args.backend, precision="bf16" if args.bf16 else "fp32", graphs=args.use_hpu_graphs)
    print(describe_run(model, args), flush=True)

    inputs = processor(images=image, return_tensors="pt").to(model.device)
    seconds = []
    with torch.no_grad():
        for _ in range(args.warmup + args.n_iterations):
            start = time.perf_counter()
            outputs = model(**inputs)
            outputs.logits.cpu()  # waits for the device
            seconds.append(time.perf_counter() - start)

    found = processor.post_process_object_detection(
        outputs, threshold=args.detect_threshold, target_sizes=[(image.height, image.width)]
    )[0]
    detections = [
        Detection(model.config.id2label[label], label, score, box)
        for label, score, box in zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
    ]
    if args.print_result:
        for label, _, score, box in detections:
            print(f"Detected {label} with confidence {round(score, 3)} at location {[round(x, 2) for x in box]}")
        if not detections:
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
            draw_detections(image, detections).save(args.save_image)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write {args.save_image} ({one_line(error)}). Choose another place.") from error
    return 0


if __name__ == "__main__":
    arguments = parse_arguments()
    raise SystemExit(run_plainly(lambda: main(arguments)))
