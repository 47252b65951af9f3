"""The CUDA backend against its peers, with random weights. ci/cuda.sh runs each step within a time limit."""

import argparse
from collections.abc import Sequence

import torch
import transformers

from accel_detr.bench.result import describe_device
from benchmarks import gpu_accuracy, gpu_jobs, gpu_models, gpu_operators
from benchmarks.gpu_bench import Bench

STEPS = {
    "ours": gpu_models.ours,
    "operators": gpu_operators.run,
    "detector": gpu_jobs.detector,
    "training": gpu_jobs.training,
    "attention": gpu_operators.dense_attention,
    "trained": gpu_accuracy.trained,
    "exported": gpu_accuracy.exported,
    "peers": gpu_models.peers,
}


def main(bench: Bench, argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("step", choices=list(STEPS))
    parser.add_argument("--models", nargs="+", default=list(bench.cases), choices=list(bench.cases))
    parser.add_argument("--batches", type=int, nargs="+", default=bench.batches)
    options = parser.parse_args(argv)
    bench.batches = options.batches
    print(f"{describe_device(bench.device)}, torch {torch.__version__}, transformers {transformers.__version__}")
    torch.manual_seed(0)
    with torch.no_grad():
        STEPS[options.step](bench, options.models)
    if bench.failures:
        raise SystemExit(f"Failed: {'; '.join(bench.failures)}.")


if __name__ == "__main__":
    main(Bench())
