"""Two real processes that leave straight after an exchange."""

import datetime
import faulthandler
import os

import pytest
import torch
import torch.distributed as dist

from accel_detr.runs import distributed


def join_and_leave(rank, folder):
    faulthandler.dump_traceback_later(120, exit=True)  # a deadlock holds the GIL
    for attempt in range(30):  # on torch 2.7, a plain destroy_process_group hangs about once in four
        store = f"file://{folder}/{attempt}"
        dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), world_size=2, rank=rank)
        assert distributed.Ranks().from_first(os.getppid) == os.getppid()
        distributed.leave()
        assert not dist.is_initialized()


@pytest.mark.slow
def test_leaving_never_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    torch.multiprocessing.spawn(join_and_leave, (tmp_path,), nprocs=2)
