"""Finds the tensors in nested arguments and in modules."""

from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in it. The caller's containers are left as they are."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict or isinstance(value, UserDict):  # processors return labels as UserDicts
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, dict) and hasattr(value, "to_tuple"):  # transformers' outputs
        return type(value)(**{key: map_tensors(function, item) for key, item in value.items()})
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def with_tensors(structure: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), structure)


def first_parameter(module: nn.Module) -> Tensor | None:
    """Return the module's first parameter, or None.

    This is a loop because torch 2.7 cannot compile `next` with a default.
    """
    for parameter in module.parameters():
        return parameter
    return None


def is_plain_parameter(value: Any) -> bool:
    """Tell whether this is an ordinary parameter: not quantised, sharded, pruned or sparse.

    Gaudi's lazy mode moves every parameter to a class of its own.
    """
    is_usual = type(value) is nn.Parameter or type(value).__name__ == "HabanaParameterWrapper"
    return is_usual and value.layout is torch.strided


def as_stock_lays_it_out(tensor: Tensor) -> Tensor:
    """Make a channels-last feature map contiguous. Fused layers give such maps, on which `view` fails."""
    return tensor.contiguous() if tensor.ndim == 4 and tensor.stride(1) == 1 else tensor
