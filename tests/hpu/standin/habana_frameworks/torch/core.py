"""Importing this turns the CPU into the Gaudi."""

import os
import sys

import torch
import torch._dynamo

from habana_frameworks.torch import _autocast
from habana_frameworks.torch.utils.internal import is_lazy

#: Called at every mark_step.
listeners = []
compiled_graphs = []


def mark_step(device_str="", sync=False):
    assert is_lazy(), "mark_step does nothing in eager mode"
    for listener in listeners:
        listener()


def _hpu_backend(graph, inputs):
    if is_lazy():
        raise RuntimeError("hpu_backend is not supported in lazy mode")
    compiled_graphs.append(graph)
    return graph


class HabanaParameterWrapper(torch.nn.Parameter):
    pass


def _to(module, *args, **kwargs):
    for parameter in module.parameters():
        parameter.__class__ = HabanaParameterWrapper
    return _stock_to(module, *args, **kwargs)


def _name_operators(*_):
    pass


def add_bridge_hooks(module):
    if is_lazy() and isinstance(module, torch.nn.Module) and _name_operators not in module._forward_hooks.values():
        module.register_forward_pre_hook(_name_operators)
        module.register_forward_hook(_name_operators)


def _uninstall():
    torch.nn.Module.to = _stock_to
    _on_new_child.remove()
    _autocast.library._destroy()


_on_new_child = torch.nn.modules.module.register_module_module_registration_hook(lambda *new: add_bridge_hooks(new[2]))
_stock_to = torch.nn.Module.to
if is_lazy():
    torch.nn.Module.to = _to
torch._dynamo.backends.registry._BACKENDS["hpu_backend"] = None
torch._dynamo.backends.registry._COMPILER_FNS["hpu_backend"] = _hpu_backend
if "STANDIN_OWNS_THE_PROCESS" in os.environ:
    sys.modules["accel_detr.hpu.backend"].HpuBackend.device_type = "cpu"
