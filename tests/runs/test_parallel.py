import itertools
import random
import threading

import pytest

from accel_detr.runs.parallel import map_in_started_batches, map_in_threads


def map_in_batches(function, items, key, size):
    return map_in_started_batches(lambda batch: lambda: function(batch), items, key, size, overlaps=False)


@pytest.mark.parametrize("seed", range(10))
def test_batches_share_a_key_keep_the_order_and_hold_few_items(seed):
    draw, read = random.Random(seed), itertools.count()
    size, keys = draw.randint(1, 5), draw.choices("abcd", [100, 20, 3, 1], k=600)

    def work(batch):
        assert len(batch) <= size
        assert len({keys[index] for index in batch}) == 1
        return batch

    items, latest = (next(read) for _ in keys), []
    for position, index in enumerate(
        map_in_batches(work, (latest.append(i) or i for i in items), keys.__getitem__, size)
    ):
        assert index == position
        assert latest[-1] - position <= 16 * size
    assert position == len(keys) - 1


def test_threads_work_at_the_same_time():
    meeting = threading.Barrier(3, timeout=30)
    assert list(map_in_threads(lambda item: (meeting.wait(), item)[1], range(6), 3, ahead=3)) == list(range(6))


def test_what_was_read_before_a_failure_is_delivered():
    def camera():
        yield from range(5)
        raise OSError("unplugged")

    results = map_in_batches(list, map_in_threads(int, camera(), 2, ahead=8), lambda item: item % 2, 8)
    assert list(itertools.islice(results, 5)) == list(range(5))
    with pytest.raises(OSError, match="unplugged"):
        next(results)
