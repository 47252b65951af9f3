"""Lays a graph's buffers out in one block of memory, the arena. Those that never meet share a place."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence

from accel_detr.cpu.graphs.steps import Buffer, KernelStep, Step

_LINE = 64


def buffers_of(step: Step) -> list[Buffer]:
    workspace = [step.workspace] if isinstance(step, KernelStep) and step.workspace else []
    return [*step.reads, *step.writes, *workspace]


def last_uses(steps: Sequence[Step]) -> dict[Step, list[Buffer]]:
    """Return the buffers that each step is the last to touch."""
    last_step = {buffer: step for step in steps for buffer in buffers_of(step)}
    ending = defaultdict(list)
    for buffer, step in last_step.items():
        ending[step].append(buffer)
    return ending


def plan_arena(steps: Sequence[Step], outside: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return the offset of each buffer that is not `outside`, and the arena's size.

    A buffer takes the first gap that fits, so that the steps keep to the same few places, which stay in the cache.
    """
    ending = last_uses(steps)
    offsets: dict[Buffer, int] = {}
    in_use: list[tuple[int, int]] = []  # starts and ends, in order
    size = 0
    for step in steps:
        for buffer in buffers_of(step):
            if buffer not in offsets and buffer not in outside:
                offsets[buffer] = _first_gap(in_use, buffer.size)
                bisect.insort(in_use, _extent(buffer, offsets))
                size = max(size, in_use[-1][1])
        for buffer in ending[step]:
            if buffer in offsets:
                in_use.remove(_extent(buffer, offsets))
    return offsets, size


def _extent(buffer: Buffer, offsets: dict[Buffer, int]) -> tuple[int, int]:
    return offsets[buffer], offsets[buffer] + buffer.size + -buffer.size % _LINE


def _first_gap(in_use: list[tuple[int, int]], size: int) -> int:
    start = 0
    for taken, end in in_use:
        if start + size <= taken:
            break
        start = max(start, end)
    return start
