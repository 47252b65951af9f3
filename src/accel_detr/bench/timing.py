"""Interleaved timing. Machines drift, so only ratios from one run mean anything."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    first_ms: float
    median_ms: float
    fastest_ms: float
    slowest_ms: float


def time_side_by_side(peers: Mapping[str, Callable[[], object]], runs: int, warmup: int = 1) -> dict[str, Timing]:
    """Time the peers by calling them in turn.

    The first one in the mapping pays for any start-up cost that they share.
    """
    samples: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(1 + warmup + runs):
        for name, peer in peers.items():
            start = time.perf_counter()
            peer()
            samples[name].append(1000 * (time.perf_counter() - start))
    return {
        name: Timing(times[0], statistics.median(times[-runs:]), min(times[-runs:]), max(times[-runs:]))
        for name, times in samples.items()
    }
