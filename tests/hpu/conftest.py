import copy
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

from accel_detr.engine.samples import HostSamples
from accel_detr.hpu import bridge, optimizer_hooks
from accel_detr.hpu.backend import HpuBackend
from tests.hpu import hardware
from tests.support import tiny

STANDIN = Path(__file__).parent / "standin"
#: The release, and PT_HPU_LAZY_MODE.
BEHAVIOURS = {"lazy": ("1.22", "1"), "old eager": ("1.19", "0"), "new eager": ("1.22", "0")}


@pytest.fixture
def standin(monkeypatch):
    """A function that installs the stand-in bridge, and returns its `habana_frameworks.torch`."""
    if hardware.ON_THE_CARD:
        pytest.skip("the real bridge is loaded")
    # Both remember the answer. Otherwise transformers would patch torch for good.
    assert not transformers.utils.is_torch_hpu_available()
    assert not accelerate.utils.is_hpu_available()
    monkeypatch.delitem(sys.modules, "habana_frameworks", raising=False)

    def install(behaviour="lazy", release=None, mode=None):
        release, mode = (release, mode) if release else BEHAVIOURS[behaviour]
        monkeypatch.setenv("STANDIN_RELEASE", release)
        monkeypatch.setenv("PT_HPU_LAZY_MODE", mode) if mode else monkeypatch.delenv("PT_HPU_LAZY_MODE", False)
        monkeypatch.syspath_prepend(STANDIN)
        monkeypatch.setattr(HpuBackend, "device_type", "cpu")
        monkeypatch.setattr("accel_detr.ops._backends", {})
        # Only a CPU's weights are read on the host.
        monkeypatch.setattr("accel_detr.engine.fingerprint.HostSamples", lambda _: HostSamples([]))
        bridge._load.cache_clear()
        bridge.problem()
        torch.compiler.reset()

        def hooked_copy(model):  # tiny models are built once, perhaps before the bridge was there
            model = copy.deepcopy(model)
            for parent in list(model.modules()):
                for name, child in list(parent._modules.items()):
                    parent.add_module(name, child)
            return model

        def built_without_the_bridge(*args, build=tiny.random_model, **kwargs):
            with sys.modules["habana_frameworks.torch.core"].suspended():
                return build(*args, **kwargs)

        monkeypatch.setattr(tiny, "deepcopy", hooked_copy)
        monkeypatch.setattr(tiny, "random_model", built_without_the_bridge)
        return sys.modules["habana_frameworks.torch"]

    yield install
    if core := sys.modules.get("habana_frameworks.torch.core"):
        core._uninstall()
    vars(torch).pop("hpu", None)
    for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
        del sys.modules[name]
    bridge._load.cache_clear()
    optimizer_hooks._training.clear()
