"""Importing this turns the CPU into the Gaudi."""

import contextlib

import torch
import torch._dynamo

import habana_frameworks
from habana_frameworks.torch import _autocast, _hpu_C
from habana_frameworks.torch.core.torch_overwrites import overwrite_torch_functions
from habana_frameworks.torch.core.weight_sharing import enable_weight_sharing
from habana_frameworks.torch.utils.internal import is_lazy

#: Called at every mark_step.
listeners = []
compiled_graphs = []
_PATCHED = (
    *(torch, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.random, torch.serialization),
    *(torch.distributed, torch.distributed.distributed_c10d),
)


def mark_step(device_str="", sync=False):
    assert is_lazy(), "mark_step does nothing in eager mode"
    _hpu_C.flush()
    for listener in listeners:
        listener()


def _hpu_backend(graph, inputs):
    if is_lazy():
        raise RuntimeError("hpu_backend is not supported in lazy mode")
    compiled_graphs.append(graph)
    return graph


def _no_fused_adamw(*_, **__):
    raise NotImplementedError("aten::_fused_adamw_ is not supported on HPU")


def _swap_patches():
    """Takes the bridge's patches off torch, or puts them back."""
    for (owner, name), other in _patches.items():
        _patches[owner, name] = vars(owner).get(name)
        delattr(owner, name) if other is None else setattr(owner, name, other)


@contextlib.contextmanager
def suspended():
    _swap_patches()
    try:
        yield
    finally:
        _swap_patches()


def _uninstall():
    _swap_patches()
    _hpu_C.abandon_capture()
    _autocast.library._destroy()


_before = {owner: dict(vars(owner)) for owner in _PATCHED}
overwrite_torch_functions()
if is_lazy():
    enable_weight_sharing()
_patches = {
    (owner, name): before.get(name)
    for owner, before in _before.items()
    for name, value in vars(owner).items()
    if value is not before.get(name)
}
if habana_frameworks.release() <= (1, 19):
    _autocast.library.impl("_fused_adamw_", _no_fused_adamw, "BackendSelect")
torch._dynamo.backends.registry._BACKENDS["hpu_backend"] = None
torch._dynamo.backends.registry._COMPILER_FNS["hpu_backend"] = _hpu_backend
