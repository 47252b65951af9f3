"""Keeps what was derived from a model's weights, for exactly as long as it is true."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from accel_detr.common.locks import PerProcessLock
from accel_detr.engine.fingerprint import Fingerprint

T = TypeVar("T")

_in_use: "WeakSet[WeightCache]" = WeakSet()
_in_use_lock = PerProcessLock()


@dataclass
class _Entry:
    fingerprint: Fingerprint
    variants: dict[Hashable, Any] = field(default_factory=dict)


class WeightCache:
    """Values derived from a module's weights and structure, such as packed convolutions.

    Every look-up checks a fingerprint. Fused optimizers and inference tensors leave no trace in it,
    so optimizer steps and the model's own methods call `drop`.
    """

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()
        self._lock = PerProcessLock()

    def __reduce__(self) -> tuple[type["WeightCache"], tuple[()]]:
        return WeightCache, ()  # a copy of the model has weights of its own

    def get(self, module: nn.Module, variant: Hashable, derive: Callable[[], T]) -> T:
        with self._lock():
            entry = self._entries.get(module)
            if entry is None or not entry.fingerprint.holds():
                entry = self._entries[module] = _Entry(Fingerprint(module))
                _watch_optimizers(self)
            if variant not in entry.variants:
                entry.variants[variant] = derive()
            return entry.variants[variant]

    def values(self) -> list[Any]:
        with self._lock():
            return [value for entry in self._entries.values() for value in entry.variants.values()]

    def drop(self) -> None:
        with self._lock():
            self._entries.clear()

    def _drop_if_stepped_by(self, optimizer: Optimizer) -> None:
        with self._lock():
            if self._entries:
                stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
                if any(not stepped.isdisjoint(entry.fingerprint.tensor_ids) for entry in self._entries.values()):
                    self._entries.clear()


def _watch_optimizers(weight_cache: WeightCache) -> None:
    with _in_use_lock():
        _install_step_hook()
        _in_use.add(weight_cache)


@cache
def _install_step_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    with _in_use_lock():
        caches = list(_in_use)
    for weight_cache in caches:
        weight_cache._drop_if_stepped_by(optimizer)
