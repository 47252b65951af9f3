"""Notices changes to a module tree. It is asked before every graph replay, so it works on flat lists."""

from contextlib import nullcontext
from itertools import chain, repeat
from operator import contains, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.common.tensors import is_plain_parameter

_TRAINING, _EPS = itemgetter("training"), itemgetter("eps")
_GEOMETRY = itemgetter("stride", "padding", "dilation", "groups", "padding_mode")
# Gaudi's parameters have Python hooks on every attribute and function, which would take most of a replay's time.
_VERSION = getattr(Tensor, "_version", property()).__get__
_past_hooks = getattr(torch._C, "DisableTorchFunction", nullcontext)
_INTEGERS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}
# PEFT's layers turn adapters on and off without touching a tensor.
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")


def _few_values(tensor: Tensor) -> Tensor:
    """A view of their bits, in which NaN equals itself."""
    line = tensor.diagonal() if tensor.ndim == 2 else tensor.flatten()
    return line[:: len(line) // 4 + 1].view(_INTEGERS.get(tensor.dtype, tensor.dtype))


def _samples_of(modules: list[nn.Module]) -> list[Tensor]:
    """On a CPU it costs little to see the edits through `.data` that change all of a linear layer's values."""
    tensors: Any = [t for module in modules if isinstance(module, nn.Linear) for t in module._parameters.values()]
    return [_few_values(t.detach()) for t in tensors if is_plain_parameter(t) and t.is_cpu]


def _with_addresses(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.layout is torch.strided and (tensor.is_cpu or tensor.is_cuda)]


class Fingerprint:
    """Catches replaced modules and tensors, hooks, mode switches, moved storage and ordinary in-place edits."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._states = [module.__dict__ for module in modules]
        self._convolutions = [module.__dict__ for module in modules if isinstance(module, nn.Conv2d)]
        self._norms = [state for state in self._states if "eps" in state]
        self._adapters = [state for state in self._states if "_disable_adapters" in state]
        hooks, children, tensor_tables = (
            [state[name] for state in self._states for name in names]
            for names in (("_forward_hooks", "_forward_pre_hooks"), ("_modules",), ("_parameters", "_buffers"))
        )
        # Most are empty, and `any` is the quickest way to see that they still are.
        self._empty = [table for table in (*hooks, *children, *tensor_tables) if not table]
        self._hooks = list(filter(None, hooks))
        self._views = [table.values() for table in (*children, *tensor_tables) if table]
        self._members = self._current_members()

        tensors = [member for member in self._members if isinstance(member, Tensor)]
        self.tensor_ids = set(map(id, tensors))
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference() and hasattr(tensor, "_version")]
        self._addressed = _with_addresses(tensors)
        self._samples = _samples_of(modules)
        self._reading = self._read()

    def holds(self) -> bool:
        members = self._current_members()
        same_members = len(members) == len(self._members) and all(map(is_, members, self._members))
        return same_members and not any(self._empty) and self._read() == self._reading

    def _current_members(self) -> list[Any]:
        return list(chain.from_iterable(self._views))

    def _read(self) -> list[Any]:
        with _past_hooks():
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
