import os

import habana_frameworks
from habana_frameworks.torch.utils.internal import is_lazy

if is_lazy() or habana_frameworks.release() >= (1, 21):
    from habana_frameworks.torch.hpu.graphs import wrap_in_hpu_graph  # noqa: F401


def is_available():
    return os.environ.get("STANDIN_DEVICE", "GAUDI2") != "none"


def get_device_name(device=None):
    return os.environ.get("STANDIN_DEVICE", "GAUDI2")


def synchronize():
    assert is_available()


def disable_dynamic_shape():
    assert is_lazy()


def memory_stats(device=None):
    return {"InUse": 0, "MaxInUse": 0, "Limit": 0}
