"""Parallel and batched maps over streams of any length. Both keep the order, and hold a bounded number of items."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int, waits: bool = False
) -> Generator[Result, None, None]:
    """Yield the function's results. `items` is read on the caller's thread; if that fails, those so far come first.

    With `waits`, closing the generator waits for the calls that are under way.
    """
    pool, iterator, failure = ThreadPoolExecutor(workers), iter(items), None
    pending: deque[Future[Result]] = deque()
    try:
        while True:
            try:
                pending.append(pool.submit(function, next(iterator)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=waits, cancel_futures=True)
    if failure:
        raise failure


def map_in_started_batches(
    start: Callable[[list[Item]], Callable[[], list[Result]]],
    items: Iterable[Item],
    key: Callable[[Item], Hashable],
    size: int,
    overlaps: bool,
) -> Iterator[Result]:
    """Yield each item's result in order, computing them in batches of items with equal keys.

    An item that has waited for 16 batches' worth of others goes in an incomplete batch. `start` returns a function that
    waits for the batch. With `overlaps`, the next batch is started before that.
    """
    waiting: dict[Hashable, dict[int, Item]] = {}  # the oldest group first
    started: deque[tuple[list[int], Callable[[], list[Result]]]] = deque()
    finished: dict[int, Result] = {}
    delivered = 0

    def collect(left: int) -> Iterator[Result]:
        nonlocal delivered
        while len(started) > left:
            places, finish = started.popleft()
            finished.update(zip(places, finish(), strict=True))
            while delivered in finished:
                delivered += 1
                yield finished.pop(delivered - 1)

    def run(group: Hashable) -> Iterator[Result]:
        batch = waiting.pop(group)
        try:
            started.append((list(batch), start(list(batch.values()))))
        except Exception:
            yield from collect(0)  # the results so far come first
            raise
        yield from collect(int(overlaps))

    numbered, failure = enumerate(items), None
    while True:
        try:
            index, item = next(numbered)
        except StopIteration:
            break
        except Exception as error:
            failure = error
            break
        waiting.setdefault(key(item), {})[index] = item
        if len(waiting[key(item)]) == size:
            yield from run(key(item))
        if waiting and index - min(next(iter(waiting.values()))) >= 16 * size:
            yield from run(next(iter(waiting)))
    for group in list(waiting):
        yield from run(group)
    yield from collect(0)
    if failure:
        raise failure
