"""Notices changes to a module tree. It is asked before every graph replay, so it works on flat lists."""

from itertools import chain, repeat
from operator import attrgetter, contains, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

_TRAINING, _EPS = itemgetter("training"), itemgetter("eps")
_GEOMETRY = itemgetter("stride", "padding", "dilation", "groups", "padding_mode")
_VERSION = attrgetter("_version")
# PEFT's layers turn adapters on and off without touching a tensor.
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")


def _few_values(tensor: Tensor) -> Tensor:
    """A view."""
    line = tensor.diagonal() if tensor.ndim == 2 else tensor.flatten()
    sample: Any = line[:: len(line) // 4 + 1]
    sample.is_fingerprint = True  # reading it on the host freezes nothing in a graph
    return sample


class Fingerprint:
    """Catches replaced modules and tensors, hooks, mode switches, moved storage and ordinary in-place edits."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._states = [module.__dict__ for module in modules]
        self._convolutions = [module.__dict__ for module in modules if isinstance(module, nn.Conv2d)]
        self._norms = [state for state in self._states if "eps" in state]
        self._adapters = [state for state in self._states if "_disable_adapters" in state]
        self._hooks = [state[name] for state in self._states for name in ("_forward_hooks", "_forward_pre_hooks")]
        self._tables = [state[name] for state in self._states for name in ("_modules", "_parameters", "_buffers")]
        self._members = self._current_members()

        tensors = [member for member in self._members if isinstance(member, Tensor)]
        dense = [tensor for tensor in tensors if tensor.layout is torch.strided]
        self.tensor_ids = set(map(id, tensors))
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference() and hasattr(tensor, "_version")]
        self._addressed = [tensor for tensor in dense if tensor.is_cpu or tensor.is_cuda]
        # On a CPU it costs little to see the edits through `.data` that change all of a linear layer's values.
        linear = {id(t) for module in modules if isinstance(module, nn.Linear) for t in module._parameters.values()}
        sampled = [tensor for tensor in dense if tensor.is_cpu and id(tensor) in linear]
        self._samples = [_few_values(tensor.detach()) for tensor in sampled]
        self._reading = self._read()

    def holds(self) -> bool:
        members = self._current_members()
        same_members = len(members) == len(self._members) and all(map(is_, members, self._members))
        return same_members and self._read() == self._reading

    def _current_members(self) -> list[Any]:
        return list(chain.from_iterable([table.values() for table in self._tables if table]))

    def _read(self) -> list[Any]:
        return [
            *map(_TRAINING, self._states),
            *map(contains, self._states, repeat("forward")),
            *map(len, self._hooks),
            *map(_GEOMETRY, self._convolutions),
            *map(_EPS, self._norms),
            *map(_VERSION, self._versioned),
            *map(Tensor.data_ptr, self._addressed),
            *map(Tensor.tolist, self._samples),
            *(repr(list(map(state.get, _ADAPTER_SWITCHES))) for state in self._adapters),
        ]
