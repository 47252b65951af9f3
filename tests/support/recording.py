"""A graph as accelerators have them: operators on fixed memory, replayed without the Python that made them."""

import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.host import depends_on_data


class _Address:
    """Where a tensor was. It does not keep that memory alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._dtype = tensor.dtype

    def read(self):
        storage = self._storage()
        assert storage is not None, "the graph reads memory that has been freed"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class _Step(NamedTuple):
    func: object
    arguments: tuple
    results: dict  # position among the operator's results -> the new tensor


class Recording(TorchDispatchMode):
    def __init__(self, refuses_uploads=False):
        super().__init__()
        self.steps, self._constants, self._refuses_uploads = [], [], refuses_uploads

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would step aside while this is active

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if depends_on_data(func, args):
            raise RuntimeError(f"{func} waits for the device, which is not permitted during a capture")
        if "lift_fresh" in func.name():
            if args[0].ndim and self._refuses_uploads:
                raise RuntimeError("a copy from the host is not permitted during a capture")
            self._constants.append(args[0])
        arguments = tree_map_only(torch.Tensor, _Address, (args, kwargs))
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        result = func(*args, **kwargs)
        leaves = enumerate(tree_leaves(result))
        new = {i: t.detach() for i, t in leaves if torch.is_tensor(t) and id(t.untyped_storage()) not in given}
        if new or func._schema.is_mutable:
            self.steps.append(_Step(func, arguments, new))
        return result

    def spoil_results(self):
        with _disable_current_modes():
            for step in self.steps:
                for tensor in step.results.values():
                    tensor.untyped_storage().fill_(255)

    def replay(self, length=None):
        with _disable_current_modes(), torch.autocast("cpu", enabled=False), torch.no_grad():
            for step in self.steps[:length]:
                args, kwargs = tree_map_only(_Address, _Address.read, step.arguments)
                results = tree_leaves(step.func(*args, **kwargs))
                for index, target in step.results.items():
                    target.copy_(results[index])
