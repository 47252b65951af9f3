"""Resident memory of the CPU backend (Linux). Usage: python benchmarks/memory.py operator | sizes"""

import argparse
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import accel_detr
from accel_detr import registry
from accel_detr.bench.memory import peak_growth, resident_megabytes
from accel_detr.bench.operator import encoder_problem
from accel_detr.bench.stock import stock_deformable_attention
from accel_detr.checkpoints.loading import load_model


def in_a_new_process(function: Callable[..., str], *arguments: Any) -> str:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def operator(peer: str, backward: bool) -> str:
    function: Any = stock_deformable_attention if peer == "stock" else accel_detr.ops.deformable_attention

    def prepared(size: tuple[int, int]) -> Callable[[], list[torch.Tensor]]:
        shapes, inputs = encoder_problem(size, batch=1, nearby=True)
        value, locations, weights = (tensor.requires_grad_(backward) for tensor in inputs)
        upstream = torch.randn_like(value).flatten(2)

        def run() -> list[torch.Tensor]:
            output = function(value, shapes, locations, weights)
            assert peer == "stock" or not backward or "accel_detr" in output.grad_fn.name()
            return [output, *(torch.autograd.grad(output, inputs, upstream) if backward else ())]

        return run

    prepared((64, 64))()
    work = prepared((800, 1066))
    results: list[torch.Tensor] = []
    growth = peak_growth(lambda: results.extend(work()), torch.device("cpu"))
    needed = sum(tensor.nbytes for tensor in results) / 2**20
    return f"{peer:<10}{'forward and backward' if backward else 'forward':<22}{growth:7.0f} MB; results {needed:.0f} MB"


@torch.no_grad()
def sizes(count: int = 240) -> str:
    """Every image has a size that the model has not seen. Every tenth is run three times."""
    model = accel_detr.optimize(load_model("facebook/detr-resnet-50"), "cpu")
    shapes = random.Random(0).sample([(h, w) for h in range(320, 420) for w in range(320, 420)], count)
    lines, extra = [], []
    for index, shape in enumerate(shapes, 1):
        pixels, times = torch.randn(1, 3, *shape), []
        for _ in range(3 if index % 10 == 0 else 1):
            start = time.perf_counter()
            model(pixels)
            times.append(1000 * (time.perf_counter() - start))
        extra += [times[0] - times[-1]] if len(times) > 1 else []
        if index % (count // 6) == 0:
            lines.append(f"after {index} sizes: {resident_megabytes():.0f} MB")
    census = accel_detr.explain(model).convolutions
    assert census is not None
    assert census.prepared == census.fused > 0
    return "\n".join([*lines, f"a new size costs {statistics.median(extra):.0f} ms more than a known one (median)"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("operator", "sizes"))
    if parser.parse_args().what == "sizes":
        print(sizes())
    else:
        assert registry.select("cpu", torch.device("cpu")).require_kernels(torch.device("cpu")) is None
        for with_backward in (False, True):
            for name in ("stock", "optimized"):
                print(in_a_new_process(operator, name, with_backward))
