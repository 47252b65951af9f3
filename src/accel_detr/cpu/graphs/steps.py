"""What a recording consists of: steps, and the buffers that they read and write."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


@dataclass(eq=False)
class Buffer:
    """The storage of an input, or of a tensor that the call made. Weights and constants are not buffers."""

    size: int
    #: If it holds indices that are known to lie below some length, that length.
    index_limit: int | None = None


class View(NamedTuple):
    """A tensor, as its place in a buffer. The offset and the strides count its elements."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(eq=False, kw_only=True)
class Step:
    name: str
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class KernelStep(Step):
    address: int
    problem: bytes
    #: For each address in the problem that lies in a buffer: its place in the problem, the buffer, and the offset.
    pointers: list[tuple[int, Buffer, int]] = field(default_factory=list)
    workspace: Buffer | None = None
    #: The storages that the problem's other addresses lie in.
    constants: list[Any] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class TorchStep(Step):
    """An operator that has no kernel. Its arguments have a `View` in place of each tensor that is in a buffer."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    #: For each tensor that it returns, the view of a new buffer, or None for one of its arguments.
    results: list[View | None]


def needed_for(outputs: list[Buffer], steps: list[Step]) -> list[Step]:
    """Return the steps without those whose results nothing reads. One that writes nothing is there for its effect."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not step.writes or not needed.isdisjoint(step.writes):
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]
