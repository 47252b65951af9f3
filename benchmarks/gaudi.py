"""DETR-R50 in bf16 on a Gaudi, beside optimum-habana's path, in the mode of this process. ci/gaudi.sh runs this."""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

import accel_detr
from accel_detr import registry
from accel_detr.bench.agreement import compare_as_sets, compare_replay
from accel_detr.bench.synthetic import random_inputs
from accel_detr.bench.timing import time_side_by_side
from accel_detr.checkpoints.loading import load_model
from accel_detr.engine import fingerprint
from accel_detr.engine.graphs.cache import GraphCache
from accel_detr.engine.samples import HostSamples
from accel_detr.hpu import bridge

#: What optimum-habana's own test allows for this model with HPU graphs. Published, not measured here.
THRESHOLDS_MS = {"GAUDI": 14.5, "GAUDI2": 7.0}


def threshold_ms() -> float:
    return THRESHOLDS_MS.get(bridge.get().device_name, THRESHOLDS_MS["GAUDI2"])


@torch.no_grad()
def python_in_a_replay(model: Any, runs: int = 500) -> float:
    """Milliseconds. The graph and the bridge do nothing here, so it also runs on the stand-in."""
    device = registry.select("hpu", model.device).backend.device_for(model.device)
    inputs = {name: tensor.to(device) for name, tensor in random_inputs(model.config, 1, 64, 64).items()}
    # Of weights on a card, neither values nor addresses are read. The stand-in's would be.
    with mock.patch.multiple(fingerprint, HostSamples=lambda _: HostSamples([]), _with_addresses=lambda _: []):
        accel_detr.optimize(model.to(device), "hpu", "bf16", graphs=True)
        for _ in range(2):
            model(**inputs)
    (cache,) = (value for value in model._runtime.cache.values() if isinstance(value, GraphCache))
    (graph,) = cache._graphs.values()
    with torch.autocast(device.type, torch.bfloat16):  # which is part of the bridge's key
        results = graph.replay(list(inputs.values()))
    graph.replay._holder = lambda *_: results  # type: ignore[attr-defined]
    idle = replace(bridge.get(), mark_step=lambda: None)
    with mock.patch.object(bridge, "_load", lambda: idle):  # noqa: PT008
        (timing,) = time_side_by_side({"": partial(model, **inputs)}, runs, warmup=3).values()
    assert cache.replays > runs
    return timing.median_ms


def upstream_model(model: Any) -> tuple[str, Any]:
    name = "stock transformers"
    if importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.habana"):
        importlib.import_module("optimum.habana.transformers.modeling_utils").adapt_transformers_to_gaudi()
        name = "optimum-habana"
    return (f"{name}, HPU graphs", bridge.get().hpu.wrap_in_hpu_graph(model)) if bridge.get().is_lazy else (name, model)


@torch.no_grad()
def main(
    model: Any, size: tuple[int, int], runs: int, upstream: Callable[[Any], tuple[str, Any]] = upstream_model
) -> None:
    backend = registry.select("hpu", model.device).backend
    device, lazy = backend.device_for(model.device), bridge.get().is_lazy
    inputs = random_inputs(model.config, 1, *size)
    expected, plain = model(**inputs), copy.deepcopy(model)
    ours = accel_detr.optimize(copy.deepcopy(model), "hpu", "bf16", graphs=lazy, compile=not lazy)
    name, theirs = upstream(model.to(device))
    inputs = {key: tensor.to(device) for key, tensor in inputs.items()}

    def run(peer: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            outputs = peer(**inputs)
        backend.synchronize(device)
        return outputs

    timings = time_side_by_side({name: partial(run, theirs), "accel_detr": partial(run, ours)}, runs, warmup=3)
    report, gap = accel_detr.explain(ours), compare_as_sets(expected, run(ours), half=True)
    assert report.replays >= runs if lazy else report.mode == "compiled", report
    eager = accel_detr.optimize(plain, "hpu", "bf16")
    for difference in (gap, compare_replay(eager, ours, inputs, rounds_differently=True)):
        assert difference.largest <= difference.allowed, difference
    print(f"{bridge.get().hpu.get_device_name()}, {'lazy' if lazy else 'eager'} mode, {size[0]}x{size[1]}, bf16")
    for peer, timing in timings.items():
        print(f"  {peer:<34}{timing.median_ms:8.2f} ms{timings[name].median_ms / timing.median_ms:7.2f}x")
    print(f"  optimum-habana's threshold is {threshold_ms()} ms")
    if lazy:
        print(f"  Our Python in a replayed call: {python_in_a_replay(plain, 10 * runs):.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gaudi", description=__doc__)
    parser.add_argument("--python-only", action="store_true", help="time only our own Python in a replayed call")
    python_only = parser.parse_args().python_only
    bridge.get()  # first, so that the model's modules get its hooks
    detr = load_model("facebook/detr-resnet-50")
    if python_only:
        print(f"{python_in_a_replay(detr):.2f} ms")
    else:
        main(detr, (800, 1066), runs=50)
