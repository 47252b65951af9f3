"""Shares work among torchrun's processes. Results travel to the first, so machines need no common disk."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from accel_detr.errors import AccelDetrError

T = TypeVar("T")
_RESULTS_PER_ROUND = 16


class Ranks:
    def __init__(self) -> None:
        if dist.is_available() and not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            dist.init_process_group("gloo")
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._group = _host_group(dist.group.WORLD) if self.count > 1 else None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def from_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first process, and give all processes its result or its error."""
        if self.count == 1:
            return work()
        box: list[Any] = [None]
        if self.is_first:
            try:
                box[0] = work()
            except (AccelDetrError, OSError) as error:
                box[0] = error
        dist.broadcast_object_list(box, group=self._group)
        if isinstance(box[0], AccelDetrError | OSError):
            raise box[0]
        return box[0]

    def share(self, items: Sequence[Any], work: Callable[[Sequence[Any]], Iterable[T]]) -> Iterator[T]:
        """Divide the items among the processes, and yield all results on the first, in order and as they come.

        The other processes yield none.
        """
        results = iter(work(items[self.rank :: self.count]))
        if self.count == 1:
            yield from results
            return
        for _ in range(0, len(items), self.count * _RESULTS_PER_ROUND):
            parts: Any = [None] * self.count if self.is_first else None
            dist.gather_object(list(itertools.islice(results, _RESULTS_PER_ROUND)), parts, group=self._group)
            for index in range(_RESULTS_PER_ROUND if self.is_first else 0):
                yield from (part[index] for part in parts if index < len(part))


@cache
def _host_group(world: Any) -> Any:
    """Return a Gloo process group with a timeout of a day.

    The other processes wait in it while the first lists or checks a whole data set.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def leave() -> None:
    """Destroy the process group at the end of a program. Without this, torch may abort while Python exits."""
    if dist.is_available() and dist.is_initialized():
        # Gloo's threads need the GIL to free the last tensors, and torch 2.7 holds it while it waits for them.
        time.sleep(0.5)
        _host_group.cache_clear()
        dist.destroy_process_group()
