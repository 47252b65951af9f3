"""Which inference calls are recorded as graphs, and how they are replayed safely. Backends only do the recording."""

import gc
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from accel_detr.backend import Backend, Forward, TensorFunction
from accel_detr.common.tensors import is_plain_parameter, map_tensors
from accel_detr.errors import InputError, one_line

LIMIT_VARIABLE = "ACCEL_DETR_MAX_GRAPHS"
_DEFAULT_LIMIT = 16
#: A graph makes room only after this many calls without it, so more shapes than graphs cannot cause endless captures.
IDLE_CALLS = 256
_REMEMBERED_SHAPES = 1024
_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique", "equal", "allclose"}
_HOST_READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "new_tensor"}

_one_capture_at_a_time = threading.Lock()


class CaptureError(Exception):
    """A call that works could not be recorded."""


def graph_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(_DEFAULT_LIMIT)
    if not text.isdecimal() or not int(text):
        raise InputError(f"{LIMIT_VARIABLE} is {text!r}. Make it a whole number of 1 or more.")
    return int(text)


@dataclass
class _Graph:
    replay: TensorFunction
    outputs: Any  # as returned during the capture; each replay's tensors take their places
    operands: Any  # a graph holds addresses only, so this keeps what it reads alive
    last_used: int = 0


class GraphCache:
    """Graphs for one state of a model's weights. Its owner drops it when they change.

    A shape runs plainly the first time, which prepares weights and kernels and lets bad input raise as usual. It is
    captured when it comes again.
    """

    def __init__(self, backend: Backend, operands: Callable[[], Any], compiled: bool) -> None:
        self._backend, self._operands, self._compiled = backend, operands, compiled
        self._limit = graph_limit()
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._cast_weights: dict[Hashable, Tensor] = {}
        self._lock = threading.Lock()
        self._calls = 0
        self.replays = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def __call__(self, forward: Forward, arguments: dict[str, Any], device: torch.device, settings: Hashable) -> Any:
        """`forward(**arguments)`, in tensors of the caller's own. `settings` is whatever else changes the result."""
        tensors: list[Tensor] = []
        signature, numerics = _signature(arguments, tensors), self._backend.graph_settings()
        if signature is None or numerics is None or not tensors:
            return forward(**arguments)
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        key = (signature, settings, numerics, autocast)

        with _replayable_state(device, autocast):
            with self._lock:
                self._calls += 1
                if key not in self._graphs and key in self._seen and self._has_room():
                    self._add(key, self._capture(forward, arguments, tensors, device))
                if graph := self._graphs.get(key):
                    graph.last_used = self._calls
                    self.replays += 1
                    copies = [output.clone() for output in graph.replay(tensors)]
                    self._backend.mark_step()  # lazy copies must be made before the next replay
                    return _with_tensors(graph.outputs, copies)
            outputs = forward(**arguments)
        with self._lock:
            self._seen[key] = None
            if len(self._seen) > _REMEMBERED_SHAPES:
                self._seen.popitem(last=False)
        return outputs

    def _has_room(self) -> bool:
        idle = (self._calls - graph.last_used > IDLE_CALLS for graph in self._graphs.values())
        return len(self._graphs) < self._limit or any(idle)

    def _add(self, key: Hashable, graph: _Graph) -> None:
        if len(self._graphs) >= self._limit:
            del self._graphs[min(self._graphs, key=lambda other: self._graphs[other].last_used)]
        self._graphs[key] = graph

    def _capture(
        self, forward: Forward, arguments: dict[str, Any], tensors: list[Tensor], device: torch.device
    ) -> _Graph:
        outputs = None

        def function(inputs: Sequence[Tensor]) -> list[Tensor]:
            nonlocal outputs
            # torch.compile would trace the mode, and compile again.
            mode: AbstractContextManager[Any] = (
                nullcontext() if self._compiled else _Recording(device, self._cast_weights)
            )
            with mode:
                outputs = forward(**_with_tensors(arguments, inputs))
            results: list[Tensor] = []
            if _signature(outputs, results) is None:
                raise CaptureError("the model returns an object that cannot be copied")
            return results

        sibling = next((graph.replay for graph in self._graphs.values()), None)
        try:
            with _one_capture_at_a_time, _without_garbage_collection():
                # A graph writes each later call's inputs into these, so they must not be the caller's.
                replay = self._backend.capture(function, [tensor.clone() for tensor in tensors], sibling)
        except Exception as error:  # the same call has worked before, so the fault is the capture's
            raise CaptureError(f"the capture failed ({one_line(error)})") from error
        return _Graph(replay, outputs, self._operands())


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting an old graph in the middle of a capture would spoil it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _replayable_state(device: torch.device, autocast: torch.dtype | None) -> Iterator[None]:
    """Buffers made in inference mode cannot be written outside it, and autocast frees its cached casts on exit."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if autocast is not None:
            stack.enter_context(torch.autocast(device.type, autocast, cache_enabled=False))
        yield


def _signature(value: Any, tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """Everything about `value` but its tensors' contents, or None if that is unknown. Collects the tensors."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if value is None or isinstance(value, bool | int | float | str):
        return type(value), value
    if type(value) in (list, tuple):
        names, items = None, value
    elif type(value) is dict or (isinstance(value, Mapping) and hasattr(value, "to_tuple")):
        names, items = tuple(value.keys()), value.values()
    else:
        return None
    parts = tuple(_signature(item, tensors) for item in items)
    return None if None in parts else (type(value), names, parts)


def _with_tensors(structure: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), structure)


class _Recording(TorchFunctionMode):
    """Refuses host reads, which a graph would freeze, and keeps autocast's casts of weights out of the graph.

    Backends run a function once before they record it, so both happen before the recording begins.
    """

    def __init__(self, device: torch.device, cast_weights: dict[Hashable, Tensor]) -> None:
        super().__init__()
        self._device, self._cast_weights = device, cast_weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self._involves_the_host(name, args, kwargs or {}):
            raise CaptureError(f"the model exchanges data with the host, through {name}")
        if func is F.linear and torch.is_autocast_enabled(self._device.type):
            args = tuple(map(self._cast_once, args))
        return func(*args, **(kwargs or {}))

    def _involves_the_host(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if not args or not isinstance(args[0], Tensor):
            return name in ("tensor", "as_tensor") and kwargs.get("device") is not None
        if name == "to":
            targets = [torch.device(t) for t in (*args[1:], kwargs.get("device")) if isinstance(t, str | torch.device)]
            return any(target.type != args[0].device.type for target in targets)
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)
        return args[0].device == self._device and (
            name in _HOST_READS or (name == "where" and len(args) + len(kwargs) == 1)
        )

    def _cast_once(self, operand: Any) -> Any:
        if not is_plain_parameter(operand) or operand.dtype != torch.float32:
            return operand
        key = (id(operand), torch.get_autocast_dtype(self._device.type))
        if key not in self._cast_weights:
            self._cast_weights[key] = operand.to(key[1])
        return self._cast_weights[key]
