"""The CPU backend with its dense kernels and without them: run this to see which suits a machine."""

import argparse
import copy
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import accel_detr
from accel_detr.bench.agreement import compare_outputs
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.result import describe_device
from accel_detr.bench.synthetic import family_config, random_inputs, random_model
from accel_detr.bench.timing import time_side_by_side
from accel_detr.models.families import installed_families


@torch.no_grad()
def compare(family: str, size: Sequence[int] | None, runs: int) -> str:
    stock = random_model(family_config(family))
    row = installed_families()[stock.config.model_type]
    height, width = size or row.usual_size
    inputs = random_inputs(stock.config, 1, height, width)
    peers: dict[str, Any] = {}
    for setting in "01":
        os.environ["ACCEL_DETR_DENSE_KERNELS"] = setting
        peers[setting] = partial(accel_detr.optimize(copy.deepcopy(stock), "cpu"), **inputs)
    without, dense = (timing.median_ms for timing in time_side_by_side(peers, runs).values())
    with OperatorCounts() as operators:
        differences = compare_outputs(peers["0"], peers["1"], half=False)
    assert operators.dense_kernel_calls, "the dense kernels did not run"
    assert all(gap.largest <= gap.allowed for gap in differences.values()), differences
    return f"{row.title:<18}{height}x{width}: {without:6.0f} ms without, {dense:6.0f} ms with, {without / dense:.2f}x"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dense_kernels", description=__doc__)
    parser.add_argument("families", nargs="+", help="such as detr or rt_detr; they get random weights")
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args(arguments)
    print(describe_device(torch.device("cpu")))
    for family in options.families:
        print(compare(family, options.size, options.runs), flush=True)


if __name__ == "__main__":
    main()
