"""DETR-R50 in bf16 on a Gaudi, beside optimum-habana's path, in the mode of this process. ci/gaudi.sh runs this."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import accel_detr
from accel_detr import registry
from accel_detr.bench.agreement import compare_as_sets, compare_replay
from accel_detr.bench.synthetic import random_inputs
from accel_detr.bench.timing import time_side_by_side
from accel_detr.checkpoints.loading import load_model
from accel_detr.hpu import bridge

#: What optimum-habana's own test allows for this model with HPU graphs on Gaudi 2. Published, not measured here.
THRESHOLD_MS = 7.0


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
    print(f"  optimum-habana's threshold for Gaudi 2 is {THRESHOLD_MS} ms")


if __name__ == "__main__":
    main(load_model("facebook/detr-resnet-50"), (800, 1066), runs=50)
