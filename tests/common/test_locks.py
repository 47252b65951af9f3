import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from accel_detr.common.locks import PerProcessLock


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_lock_that_another_thread_holds_is_free_in_a_forked_child():
    lock = PerProcessLock()

    def take():
        assert lock().acquire(blocking=False)

    with ThreadPoolExecutor(1) as other:
        other.submit(take).result()
        assert not lock().acquire(blocking=False)
        child = multiprocessing.get_context("fork").Process(target=take)
        child.start()
        child.join()
    assert child.exitcode == 0
