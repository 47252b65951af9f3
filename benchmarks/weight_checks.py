"""What it costs to notice edited weights. Usage: python -m benchmarks.weight_checks MODEL [--size N]"""

import argparse
import statistics
import time

import torch

import accel_detr
from accel_detr.checkpoints.loading import load_model
from accel_detr.engine.samples import HostSamples


@torch.no_grad()
def main(name: str, size: int, runs: int) -> None:
    model = accel_detr.optimize(load_model(name), backend="cpu")
    pixels = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    reads: list[float] = []
    read = HostSamples.read

    def timed_read(self: HostSamples) -> bytes:
        start = time.perf_counter()
        values = read(self)
        reads.append(time.perf_counter() - start)
        return values

    # Timed within real calls, where the caches are cold.
    HostSamples.read = timed_read  # type: ignore[method-assign]
    model(pixels)
    checks, forwards = [], []
    for _ in range(runs):
        reads.clear()
        start = time.perf_counter()
        model(pixels)
        forwards.append(time.perf_counter() - start)
        assert reads
        checks.append(sum(reads))
    check, forward = statistics.median(checks), statistics.median(forwards)
    print(f"{len(reads)} reads take {1000 * check:.2f} ms of {1000 * forward:.0f} ms: {check / forward:.2%}")

    stock = load_model(name)
    before = model(pixels).logits
    for parameter in (*model.parameters(), *stock.parameters()):
        parameter.data.mul_(0.97)
    after = model(pixels).logits
    # Two-stage models may rank their queries in another order.
    gap = (after.flatten().sort().values - stock(pixels).logits.flatten().sort().values).abs().max()
    print(f"The edit moves the logits by {(after - before).abs().max():.2g}. They are then {gap:.2g} from stock's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--runs", type=int, default=15)
    arguments = parser.parse_args()
    main(arguments.model, arguments.size, arguments.runs)
