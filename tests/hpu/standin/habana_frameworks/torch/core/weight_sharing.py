"""In lazy mode, a parameter moves to a class with Python hooks as soon as it is moved or looked up."""

import torch
from torch.nn import Module, Parameter


class HabanaParameterWrapper(Parameter):
    def __getattribute__(self, name):
        return super().__getattribute__(name)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _hooked(value):
    if type(value) is Parameter:
        value.__class__ = HabanaParameterWrapper
    return value


def enable_weight_sharing():
    look_up, move = Module.__getattr__, Module.to

    def to(module, *args, **kwargs):
        """Moving to a lazy device makes new parameters, so the tied ones are tied again."""
        places = [(part, name, _hooked(p)) for part in module.modules() for name, p in part._parameters.items()]
        moved, result = {}, move(module, *args, **kwargs)
        for part, name, before in places:
            part._parameters[name] = moved.setdefault(id(before), part._parameters[name])
        return result

    Module.__getattr__, Module.to = lambda module, name: _hooked(look_up(module, name)), to
