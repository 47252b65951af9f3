"""In lazy mode, every child module gets two hooks, and `torch.save` writes a copy of each tensor that it meets."""

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from habana_frameworks.torch.utils.internal import is_lazy


def _name_operators(*_):
    pass


def _hooking(attach):
    def hook_and_attach(parent, name, child):
        if isinstance(child, Module) and not vars(child).get("names_hook"):
            child.register_forward_pre_hook(_name_operators)
            child.register_forward_hook(_name_operators, always_call=True)
            child.names_hook = True
        attach(parent, name, child)

    return hook_and_attach


def overwrite_torch_functions():
    if is_lazy():
        save = torch.save
        Module.__setattr__, Module.add_module = _hooking(Module.__setattr__), _hooking(Module.add_module)
        torch.save = lambda value, *args, **kwargs: save(
            tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value), *args, **kwargs
        )
