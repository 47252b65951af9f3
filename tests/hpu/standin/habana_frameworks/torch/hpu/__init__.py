import contextlib
import importlib
import os
import sys

import habana_frameworks
from habana_frameworks.torch import _hpu_C
from habana_frameworks.torch._hpu_C import is_autocast_hpu_enabled  # noqa: F401
from habana_frameworks.torch.hpu import random  # noqa: F401
from habana_frameworks.torch.hpu.random import manual_seed_all  # noqa: F401
from habana_frameworks.torch.utils.internal import is_lazy

has_dynamic_shapes = True
Stream, Event = type("Stream", (), {}), type("Event", (), {})
default_stream, stream = Stream, contextlib.nullcontext


def __getattr__(name):
    """Late, because the bridge's own graphs module imports all of the package."""
    has_graphs = is_lazy() or habana_frameworks.release() >= (1, 21)
    if has_graphs and name in ("HPUGraph", "wrap_in_hpu_graph", "wrap_in_hpu_graph_func"):
        return getattr(importlib.import_module(f"{__name__}.graphs"), name)
    raise AttributeError(name)


def is_available():
    if "STANDIN_OWNS_THE_PROCESS" in os.environ and "accel_detr.hpu.bridge" in sys.modules:
        importlib.import_module("accel_detr.hpu.backend").HpuBackend.device_type = "cpu"
    return get_device_name() != "none"


def get_device_name(device=None):
    return os.environ.get("STANDIN_DEVICE", "GAUDI2")


def set_device(device):
    raise RuntimeError(f"The stand-in has only CPU tensors, and something wants to move a model to {device}.")


def synchronize():
    assert is_available()
    _hpu_C.flush()


def disable_dynamic_shape():
    global has_dynamic_shapes
    assert is_lazy()
    has_dynamic_shapes = False


def memory_stats(device=None):
    return {"InUse": 0, "MaxInUse": 0, "Limit": 0}
