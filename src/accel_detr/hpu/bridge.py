"""What the backend uses of `habana_frameworks`."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from accel_detr.errors import one_line


@dataclass(frozen=True)
class Bridge:
    hpu: Any
    #: As the bridge says: what an unset PT_HPU_LAZY_MODE means has changed between releases.
    is_lazy: bool
    mark_step: Callable[[], None]
    fused_sdpa: Any
    #: Up to at least 1.19, the gradient of `grid_sample` runs on the CPU.
    differentiates_grid_sample: bool

    @cached_property  # asking takes hold of the card, so it waits until a model needs it
    def device_name(self) -> str:
        return self.hpu.get_device_name().upper()


@cache
def _load() -> Bridge | str:
    if importlib.util.find_spec("habana_frameworks") is None:
        return "habana_frameworks is not installed; on a Gaudi, use Intel's PyTorch container"
    try:
        from habana_frameworks.torch import core, hpu
        from habana_frameworks.torch.hpex.kernels import FusedSDPA
        from habana_frameworks.torch.utils.internal import is_lazy

        if not hpu.is_available():
            return "the bridge finds no Gaudi; check hl-smi, and start the container with --runtime=habana"
    except Exception as error:  # it asserts on torch's version, and loads native libraries
        return f"habana_frameworks does not import ({one_line(error)}); install the torch that it was built for"
    has_kernel = getattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda *_: False)
    return Bridge(hpu, is_lazy(), core.mark_step, FusedSDPA, has_kernel("aten::grid_sampler_2d_backward", "HPU"))


def problem() -> str | None:
    outcome = _load()
    return outcome if isinstance(outcome, str) else None


def get() -> Bridge:
    outcome = _load()
    if isinstance(outcome, str):
        raise RuntimeError(f"Cannot use the hpu backend: {outcome}.")
    return outcome
