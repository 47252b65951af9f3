"""How much of a replayed forward runs on one thread, what that allows on 16 cores, and the rate on each thread count.

python -m benchmarks.threads d-fine-n rf-detr-n [--precision int8] [--threads 1 2] [--steps 10]
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

import accel_detr
from accel_detr.bench.synthetic import random_inputs
from accel_detr.cpu.graphs.replay import Timing
from accel_detr.engine import requested_outputs
from accel_detr.engine.graphs.cache import GraphCache
from benchmarks import architectures


def latest_graph(model: Any) -> Any:
    (cache,) = (value for value in model._runtime.cache.values() if isinstance(value, GraphCache))
    return cache.replays_held()[0]


def timed_replay(model: Any, inputs: dict[str, Any]) -> tuple[float, float, Counter[str]]:
    """Return a whole call's milliseconds, the share of them outside the parallel loops, and each kernel's."""
    model(**inputs)
    assert not accel_detr.explain(model).no_graph
    graph = latest_graph(model)
    model(**inputs)  # this leaves the caches as cold for our Python as they are in use
    timings = graph.timings = (Timing * len(graph.steps))()
    start = time.perf_counter()
    model(**inputs)
    milliseconds = 1000 * (time.perf_counter() - start)
    graph.timings = None

    kernels: Counter[str] = Counter()
    for step, timing in zip(graph.steps, timings, strict=True):
        kernels[step.name] += timing.nanoseconds / 1e6
    shared = sum(timing.shared_nanoseconds for timing in timings) / 1e6
    return milliseconds, 1 - shared / milliseconds, kernels


def report(name: str, options: argparse.Namespace) -> None:
    model = accel_detr.optimize(architectures.random_model(name), "cpu", options.precision, graphs=True)
    inputs = random_inputs(model.config, 1, *architectures.usual_size(name))
    inputs.pop("pixel_mask", None)
    calls: dict[int, list[Any]] = {count: [] for count in options.threads}
    for _ in range(options.runs):
        for count, results in calls.items():
            torch.set_num_threads(count)
            if not results:
                model(**inputs)
            results.append(timed_replay(model, inputs))

    times = {count: statistics.median(result[0] for result in results) for count, results in calls.items()}
    most = max(calls)
    serial = statistics.median(result[1] for result in calls[most])
    on_16_cores = times[most] * (serial + (1 - serial) * most / 16)  # Amdahl's law: a bound, and no measurement
    rates = ", ".join(f"{1000 / milliseconds:.1f}/s on {count}" for count, milliseconds in times.items())
    print(f"{name:<16}{rates}; {serial:.1%} on one thread; at most {1000 / on_16_cores:.0f}/s on 16 cores", flush=True)
    for kernel, milliseconds in calls[most][-1][2].most_common(options.steps):
        print(f"  {milliseconds:7.2f} ms  {kernel}")


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("models", nargs="+", help=f"families, or {', '.join(architectures.ARCHITECTURES)}")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, torch.get_num_threads()])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=0, help="also list so many of the slowest kernels")
    parser.add_argument("--as-detector", action="store_true", help="compute only the outputs that Detector reads")
    options = parser.parse_args(arguments)
    with requested_outputs.only(("logits", "pred_boxes") if options.as_detector else None):
        for name in options.models:
            report(name, options)


if __name__ == "__main__":
    main()
