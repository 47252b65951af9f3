import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import transformers

from accel_detr.hpu import bridge, steps
from accel_detr.hpu.backend import HpuBackend

STANDIN = Path(__file__).parent / "standin"
#: The release, and PT_HPU_LAZY_MODE.
BEHAVIOURS = {"lazy": ("1.22", "1"), "old eager": ("1.19", "0"), "new eager": ("1.22", "0")}


@pytest.fixture
def standin(monkeypatch):
    """A function that installs the stand-in bridge, and returns its `habana_frameworks.torch`."""
    if importlib.util.find_spec("habana_frameworks"):
        pytest.skip("the real bridge is installed")
    assert not transformers.utils.is_torch_hpu_available()  # remembered; else transformers would patch torch

    def install(behaviour="lazy", release=None, mode=None):
        release, mode = (release, mode) if release else BEHAVIOURS[behaviour]
        monkeypatch.setenv("STANDIN_RELEASE", release)
        monkeypatch.setenv("PT_HPU_LAZY_MODE", mode) if mode else monkeypatch.delenv("PT_HPU_LAZY_MODE", False)
        monkeypatch.syspath_prepend(STANDIN)
        monkeypatch.setattr(HpuBackend, "device_type", "cpu")
        monkeypatch.setattr("accel_detr.ops._backends", {})
        bridge._load.cache_clear()
        bridge.problem()
        torch.compiler.reset()
        return sys.modules["habana_frameworks.torch"]

    yield install
    if core := sys.modules.get("habana_frameworks.torch.core"):
        core._uninstall()
    for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
        del sys.modules[name]
    bridge._load.cache_clear()
    steps._training.clear()
