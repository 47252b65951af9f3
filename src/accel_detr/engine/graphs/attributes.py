"""Notices changes to the plain values that forwards read on every call, and that a graph freezes."""

from itertools import chain
from operator import is_
from typing import Any

from torch import nn

#: The weight cache watches all that matters of these, and they are most of a model.
_WATCHED_ELSEWHERE = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.LayerNorm, nn.ReLU, nn.Identity, nn.Sequential)


class Attributes:
    """A snapshot of the public attributes of a model's modules, and of the configs of its parts."""

    def __init__(self, model: nn.Module) -> None:
        modules = [module for module in model.modules() if not isinstance(module, _WATCHED_ELSEWHERE)]
        configs = {id(config): config for config in (vars(module).get("config") for module in modules)}
        owners = [*modules, *(config for config in configs.values() if hasattr(config, "__dict__"))]
        own_config = vars(model).get("config")  # its numbers are part of each graph's key
        watched = [
            (vars(owner), name, value)
            for owner in owners
            for name, value in vars(owner).items()
            if _is_public(name) and not (owner is own_config and is_number(value))
        ]
        self._states = [vars(owner) for owner in owners]
        self._owners = [state for state, _, _ in watched]
        self._names = [name for _, name, _ in watched]
        self._lists = [value for _, _, value in watched if isinstance(value, list)]
        self._values, self._lengths = self._read_values(), self._read_lengths()

    def have_changed(self) -> bool:
        return self._read_lengths() != self._lengths or not all(map(is_, self._read_values(), self._values))

    def _read_values(self) -> list[Any]:
        return [*map(dict.get, self._owners, self._names), *chain.from_iterable(self._lists)]

    def _read_lengths(self) -> list[int]:
        return [*map(len, self._states), *map(len, self._lists)]


def is_number(value: Any) -> bool:
    return type(value) in (bool, int, float)


def _is_public(name: str) -> bool:
    return name != "training" and not name.startswith("_")
