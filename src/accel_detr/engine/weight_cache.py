"""Keeps what was derived from a model's weights, for exactly as long as it is true."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from accel_detr.backend import Backend
from accel_detr.common.locks import PerProcessLock
from accel_detr.common.tensors import tensors_in
from accel_detr.engine.fingerprint import Fingerprint
from accel_detr.engine.samples import DeviceSamples

T = TypeVar("T")
_BYTES_BY_SHAPE = 32 << 20

_in_use: "WeakSet[WeightCache]" = WeakSet()
_in_use_lock = PerProcessLock()


@dataclass
class _Entry:
    fingerprint: Fingerprint
    variants: dict[Hashable, Any] = field(default_factory=dict)


class RecentTensors:
    """An LRU cache of tensors with a size limit, since a folder of photos may have any number of shapes."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = PerProcessLock()

    def get(self, key: Hashable) -> Any:
        with self._lock():
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def put(self, key: Hashable, value: Any) -> None:
        tensors = tensors_in(value)
        with self._lock():
            # The extra bytes bound the number of small values.
            self._values[key] = value, sum(tensor.numel() * tensor.element_size() for tensor in tensors) + (64 << 10)
            while sum(size for _, size in self._values.values()) > _BYTES_BY_SHAPE:
                self._values.popitem(last=False)

    def clear(self) -> None:
        with self._lock():
            self._values.clear()


class WeightCache:
    """Values derived from a module's weights and structure, such as packed convolutions.

    Every look-up checks a fingerprint. On a device, fused optimizers and inference tensors leave no trace in it,
    so optimizer steps, replaced modules and the model's own methods drop it all.
    """

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()
        self._lock = PerProcessLock()
        self.by_shape = RecentTensors()
        self._samples: DeviceSamples | None = None

    def get(self, module: nn.Module, variant: Hashable, derive: Callable[[], T]) -> T:
        with self._lock():
            entry = self._entries.get(module)
            if entry is None or not entry.fingerprint.holds():
                if entry is not None:
                    self._samples = None
                entry = self._entries[module] = _Entry(Fingerprint(module))
                _watch_for_changes(self)
            if variant not in entry.variants:
                entry.variants[variant] = derive()
            return entry.variants[variant]

    def unchecked(self, module: nn.Module, variant: Hashable) -> tuple[Any, Callable[[], bool]] | None:
        """Return a value that may be outdated but reads no freed memory, and a function that tells if it is current."""
        with self._lock():
            entry = self._entries.get(module)
            if entry is None or variant not in entry.variants or not entry.fingerprint.are_tensors_in_place():
                return None
            return entry.variants[variant], entry.fingerprint.holds_otherwise

    def samples(self, model: nn.Module, backend: Backend) -> DeviceSamples:
        """Return the sampler of the model's weights on a device. It is made anew after each change that is noticed."""
        with self._lock():
            if self._samples is None or self._samples.are_outdated():
                self._samples = DeviceSamples(model, backend)
            return self._samples

    def has(self, module: nn.Module) -> bool:
        """Tell whether anything is kept for the module."""
        return module in self._entries

    def values(self) -> list[Any]:
        with self._lock():
            return [value for entry in self._entries.values() for value in entry.variants.values()]

    def drop(self) -> None:
        with self._lock():
            self._entries.clear()
            self._samples = None
            self.by_shape.clear()

    def _drop_if_holding(self, tensor_ids: set[int]) -> None:
        with self._lock():
            if any(not tensor_ids.isdisjoint(entry.fingerprint.tensor_ids) for entry in self._entries.values()):
                self._entries.clear()
                self._samples = None


def _watch_for_changes(weight_cache: WeightCache) -> None:
    with _in_use_lock():
        _install_hooks()
        _in_use.add(weight_cache)


@cache
def _install_hooks() -> None:
    register_optimizer_step_post_hook(_after_step)
    register_module_module_registration_hook(_before_replacing)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _drop_all_that_hold(parameter for group in optimizer.param_groups for parameter in group["params"])


def _before_replacing(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Clear the caches that depend on a module that is being replaced.

    PEFT wraps a layer, merges its adapter through `.data` and puts the layer back, which leaves no other trace.
    """
    old = vars(parent).get("_modules", {}).get(name)
    if old is not None and old is not child:
        _drop_all_that_hold(old.parameters())


def _drop_all_that_hold(tensors: Iterable[Tensor]) -> None:
    with _in_use_lock():
        caches = [weight_cache for weight_cache in _in_use if weight_cache._entries]
    tensor_ids = set(map(id, tensors)) if caches else set()
    for weight_cache in caches:
        weight_cache._drop_if_holding(tensor_ids)
