import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accel_detr.cpu import buffers
from accel_detr.cpu.buffers import Pool


@pytest.fixture(autouse=True)
def _pool_small_tensors(monkeypatch):
    monkeypatch.setattr(buffers, "SMALLEST_POOLED", 10)


def test_memory_is_reused_only_once_its_last_view_is_gone():
    pool = Pool()
    tensor = pool.empty(10, 10)
    address, survivors = tensor.data_ptr(), [tensor[3:].T, tensor.numpy(), tensor.untyped_storage()]
    del tensor
    while survivors:
        assert pool.empty(10, 10).data_ptr() != address
        survivors.pop()
    assert address in [tensor.data_ptr() for tensor in (pool.empty(10, 10), pool.empty(10, 10))]


def test_threads_never_get_the_same_memory():
    pool = Pool()

    def churn(seed):
        draw, kept = random.Random(seed), []
        for step in range(500):
            mark = float(1000 * seed + step)
            kept.append((pool.empty(draw.randint(1, 2000)).fill_(mark), mark))
            assert kept[-1][0].data_ptr() % 64 == 0
            if len(kept) > 6:
                tensor, mark = kept.pop(draw.randrange(len(kept)))
                assert (tensor == mark).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))


def test_ever_larger_sizes_do_not_pile_up():
    pool = Pool()
    for size in range(1000, 3000, 7):
        forward = [pool.empty(size * share) for share in (4, 1, 2)]
        del forward
    assert pool.size() <= 2 * 7 * 3000


def test_a_kept_result_does_not_keep_its_whole_block_from_use():
    pool, results = Pool(), []
    for _ in range(50):
        pool.empty(10_000)
        results.append(pool.empty(160))
    assert pool.size() <= 3 * 10_000


def test_it_shrinks_once_kept_results_are_let_go(monkeypatch):
    monkeypatch.setattr(buffers, "_PATIENCE", 8)
    pool = Pool()
    kept = [pool.empty(100) for _ in range(50)]
    address = kept[0].data_ptr()
    del kept[:-1]
    assert {pool.empty(100).data_ptr() for _ in range(16)} == {address}
    assert pool.size() == 2 * 100


def test_the_shared_pool_lives_only_while_it_is_held(monkeypatch):
    monkeypatch.setattr(buffers, "_pools", weakref.WeakValueDictionary())
    pool = buffers.shared_pool()
    tensor, watcher = buffers.empty(100).fill_(7), weakref.ref(pool)
    assert buffers.shared_pool() is pool
    assert pool.size() == 100
    del pool
    assert watcher() is None
    assert torch.equal(tensor, torch.full((100,), 7.0))


def test_memory_serves_any_type():
    pool = Pool()
    address = pool.empty(1024).data_ptr()
    small = [pool.empty(1024, dtype=dtype) for dtype in (torch.bfloat16, torch.uint8)]
    assert [(part.data_ptr() - address, part.nbytes) for part in small] == [(0, 2048), (2048, 1024)]
    assert pool.size(torch.uint8) == 4096
