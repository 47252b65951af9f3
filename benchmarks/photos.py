"""Image handling against transformers, with DETR-R50. Usage: python benchmarks/photos.py jpeg | folder DIR | memory"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from skimage import data

import accel_detr
from accel_detr.bench.timing import time_side_by_side
from accel_detr.checkpoints.preprocessing import Normaliser
from accel_detr.detection.preparing import prepare
from accel_detr.media.finding import find_sources

MODEL = "facebook/detr-resnet-50"


def report(peers: dict[str, Any], runs: int, per: int = 1, warmup: int = 1) -> None:
    timings = time_side_by_side(peers, runs, warmup)
    for name, timing in timings.items():
        print(
            f"{name:<34}{timing.median_ms / per:9.1f} ms{timing.median_ms / timings['accel_detr'].median_ms:7.2f}x ours"
        )


def jpeg(scratch: Path) -> None:
    """A sample photo, enlarged and given a sensor's noise, so that the file is as large as a phone's."""
    pixels = np.array(Image.fromarray(data.coffee()).resize((4032, 3024), Image.Resampling.BICUBIC), np.float32)
    pixels += np.random.default_rng(0).normal(0, 3, (3024, 4032, 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path := scratch / "photo.jpg", quality=90)
    detector = accel_detr.Detector.from_pretrained(MODEL, backend="cpu")

    def ours(is_fast: bool = False) -> torch.Tensor:
        item = prepare(path, detector.preprocessing.with_decoding(is_fast=is_fast))
        assert item.canvas is not None
        normalise = Normaliser(detector.preprocessing, torch.device("cpu"))
        return normalise(item.canvas[None], None, torch.float32)["pixel_values"]

    def stock(kind: str) -> Any:
        processor = transformers.AutoImageProcessor.from_pretrained(MODEL, backend=kind)
        return lambda: processor(Image.open(path).convert("RGB"), return_tensors="pt")["pixel_values"]

    peers = {f"Pillow and the {kind} processor": stock(kind) for kind in ("torchvision", "pil")}
    gap, fast_gap = (max((peer() - ours(fast)).abs().mean() for peer in peers.values()) for fast in (False, True))
    assert gap < fast_gap < 0.02
    print(f"4032x3024, {path.stat().st_size / 1e6:.1f} MB")
    print(f"Mean difference of the inputs: {gap:.4f}, and {fast_gap:.4f} with --fast-decode")
    report({"accel_detr": ours, "with --fast-decode": lambda: ours(True), **peers}, runs=30)


def folder(source: str, count: int) -> None:
    paths = [found.name for found in find_sources([source])[:count]]
    pipeline = transformers.pipeline("object-detection", MODEL, device="cpu")
    detector = accel_detr.Detector.from_pretrained(MODEL, backend="cpu")
    found: dict[str, int] = {}
    peers = {
        "accel_detr": lambda: found.update(ours=sum(map(len, detector(paths, threshold=0.9)))),
        "pipeline": lambda: found.update(stock=sum(map(len, pipeline(paths, threshold=0.9)))),
    }
    report(peers, runs=3, per=len(paths), warmup=0)
    census = accel_detr.explain(detector.model).convolutions
    assert census is not None
    assert census.prepared == census.fused > 0
    assert abs(found["ours"] - found["stock"]) <= 0.02 * found["stock"], found
    print(f"{len(paths)} images; detections: {found}")


def memory(scratch: Path) -> None:
    """Peak resident size of the whole command. The images are small, and come in 40 shapes."""
    photo = Image.fromarray(data.coffee())
    for count in (1000, 10000):
        (images := scratch / str(count)).mkdir()
        for index in range(count):
            photo.resize((200 + index % 40 * 3, 200), Image.Resampling.NEAREST).save(images / f"{index}.jpg")
        output = scratch / f"{count}.jsonl"
        flags: list[Any] = [
            images,
            "--size",
            "32",
            "--threshold",
            "0",
            "--batch-size",
            "16",
            "--output",
            output,
            "--quiet",
        ]
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "accel_detr", "detect", *flags]).pid, 0)
        assert (status, output.read_bytes().count(b"\n")) == (0, count)
        print(f"{count} images: {usage.ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("jpeg", "folder", "memory"))
    parser.add_argument("folder", nargs="?", default=".")
    parser.add_argument("--count", type=int, default=16, help="how many of the folder's images (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.what == "folder":
        folder(arguments.folder, arguments.count)
    else:
        with tempfile.TemporaryDirectory() as directory:
            {"jpeg": jpeg, "memory": memory}[arguments.what](Path(directory))
