"""Notices changes to a module tree. It is asked before every graph replay, so it works on flat lists."""

from contextlib import nullcontext
from itertools import chain, repeat
from operator import contains, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.engine.samples import HostSamples

_TRAINING, _EPS = itemgetter("training"), itemgetter("eps")
_GEOMETRY = itemgetter("stride", "padding", "dilation", "groups", "padding_mode")
_WINDOW = itemgetter("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
# Gaudi's parameters have Python hooks on every attribute and function, which would take most of a replay's time.
_VERSION = getattr(Tensor, "_version", property()).__get__
_past_hooks = getattr(torch._C, "DisableTorchFunction", nullcontext)
# PEFT's layers turn adapters on and off without touching a tensor.
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")


def _with_addresses(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.layout is torch.strided and (tensor.is_cpu or tensor.is_cuda)]


class Fingerprint:
    """A snapshot of a module tree that detects later changes.

    It catches replaced modules and tensors, hooks, mode switches, moved storage and in-place edits.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._states = [module.__dict__ for module in modules]
        self._convolutions = [module.__dict__ for module in modules if isinstance(module, nn.Conv2d)]
        self._pools = [module.__dict__ for module in modules if isinstance(module, nn.MaxPool2d)]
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
        self._reading, self._addresses = self._read(), self._read_addresses()
        with _past_hooks():
            self._samples = HostSamples(tensors)
        self._values = self._samples.read()

    def holds(self) -> bool:
        return self.are_tensors_in_place() and self.holds_otherwise()

    def are_tensors_in_place(self) -> bool:
        return self._read_addresses() == self._addresses

    def holds_otherwise(self) -> bool:
        """Tell whether nothing else has changed. The caller has seen to `are_tensors_in_place`."""
        members = self._current_members()
        same_members = len(members) == len(self._members) and all(map(is_, members, self._members))
        if not same_members or any(self._empty) or self._read() != self._reading:
            return False
        return self._samples.read() == self._values

    def _current_members(self) -> list[Any]:
        return list(chain.from_iterable(self._views))

    def _read_addresses(self) -> list[int]:
        with _past_hooks():
            return list(map(Tensor.data_ptr, self._addressed))

    def _read(self) -> list[Any]:
        with _past_hooks():
            return [
                *map(_TRAINING, self._states),
                *map(contains, self._states, repeat("forward")),
                *map(len, self._hooks),
                *map(_GEOMETRY, self._convolutions),
                *map(_WINDOW, self._pools),
                *map(_EPS, self._norms),
                *map(_VERSION, self._versioned),
                *(repr(list(map(state.get, _ADAPTER_SWITCHES))) for state in self._adapters),
            ]
