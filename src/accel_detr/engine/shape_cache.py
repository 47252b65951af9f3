"""Tensors that depend on shapes alone, such as anchors and position grids. Inference makes each of them once."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import nn

from accel_detr.engine import call_state, gate
from accel_detr.engine.gate import FastPath

T = TypeVar("T")


def constant(
    module: Any, key: tuple[Hashable, ...], device: torch.device, make: Callable[[], T], of: nn.Module | None = None
) -> T:
    """Return `make()`, cached by `key` in inference.

    `make` may also read the weights of the module `of`. Never edit the result or return it to the model's caller.
    `module` is any optimized module of the model.
    """
    # A graph of the caller's keeps its first inputs as buffers, and would overwrite a constant among them.
    if not gate.allows(FastPath.PREPARED, module) or module._runtime.has_met_callers_graph:
        return make()
    runtime = module._runtime
    weights = None if of is None else runtime.cache.get(of, "identity", object)
    full_key = (*key, device, runtime.precision.in_effect(device), weights)
    held = call_state.current.held_constants
    if held is not None and full_key in held:
        return held[full_key]
    if runtime.backend.is_capturing():  # a graph of the user's would not keep it alive
        return make()
    value = runtime.cache.by_shape.get(full_key)
    if value is None:
        with runtime.backend.outside_graph():
            value = make()
        runtime.backend.publish(device)
        runtime.cache.by_shape.put(full_key, value)
    if held is not None:
        held[full_key] = value
    return value
