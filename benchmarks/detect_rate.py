"""`detect` over a folder or a video, against the rate of its model alone and of reading alone, on the same cores.

python -m benchmarks.detect_rate photos/ clip.mp4 [--model d-fine-n]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import accel_detr
from accel_detr.checkpoints.preprocessing import Normaliser
from accel_detr.detect_job.job import DetectJob
from accel_detr.detection.preparing import prepare
from accel_detr.engine import requested_outputs
from accel_detr.media.finding import find_sources
from accel_detr.media.source import Source
from accel_detr.media.video.files import read_frames
from benchmarks import architectures

_DETECTIONS = 10  # in a picture, on average


def seconds_for(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def canvases_of(source: Path, detector: Any) -> Any:
    """Yield each picture of the source, decoded and resized on this thread."""
    if source.is_dir():
        images: Any = (found.name for found in find_sources([str(source)]))
    else:
        images = (frame.image for frame in read_frames(Source.of(source)))
    return (prepare(image, detector.preprocessing).canvas for image in images)


def report(source: Path, detector: Any, rounds: int, folder: Path) -> None:
    normalise = Normaliser(detector.preprocessing, detector.model.device)
    canvases = list(canvases_of(source, detector))
    some = canvases[:: max(1, len(canvases) // 25)]
    inputs = [normalise(canvas[None], None, torch.float32)["pixel_values"] for canvas in some]

    def model_alone() -> list[torch.Tensor]:
        with torch.no_grad(), requested_outputs.only(("logits", "pred_boxes")):  # as `detect` calls it
            return [detector.model(pixel_values=pixels)["logits"] for pixels in inputs]

    def detect() -> None:
        output = folder / "rows.jsonl"
        job = DetectJob(
            sources=[str(source)], load_detector=lambda: detector, output=output, overwrite=True, progress=False
        )
        summary = job.run()
        assert summary is not None
        assert summary.detections
        assert output.read_bytes().count(b"\n") == len(canvases)
        assert not accel_detr.explain(detector.model).no_graph

    # Random weights find everything or nothing at a usual threshold.
    scores = torch.cat(model_alone()).sigmoid().flatten()
    detector.threshold = scores.topk(_DETECTIONS * len(inputs)).values[-1].item()
    shares, rates, model_times = [], [], [seconds_for(model_alone) / len(inputs)]
    for _ in range(rounds):
        rates.append(len(canvases) / seconds_for(detect))
        model_times.append(seconds_for(model_alone) / len(inputs))
        shares.append(rates[-1] * statistics.mean(model_times[-2:]))

    start = time.process_time()
    list(canvases_of(source, detector))
    reading = (time.process_time() - start) / len(canvases) / torch.get_num_threads()
    model = statistics.median(model_times)
    rates_text = f"{len(canvases)} pictures at {statistics.median(rates):.1f}/s, the model alone at {1 / model:.1f}/s"
    bound = model / (model + reading)
    print(f"{source.name}: {rates_text}: {statistics.median(shares):.0%}. Decoding and resizing allow {bound:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detect_rate", description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument(
        "--model", default="d-fine-n", choices=[name for name in architectures.ARCHITECTURES if "d-fine" in name]
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    detector = accel_detr.Detector(architectures.random_model(options.model), transformers.RTDetrImageProcessor())
    with tempfile.TemporaryDirectory() as folder:
        for source in options.sources:
            report(source, detector, options.rounds, Path(folder))


if __name__ == "__main__":
    main()
