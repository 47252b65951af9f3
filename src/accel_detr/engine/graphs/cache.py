"""Which calls are recorded as graphs, and how they are replayed safely. Backends only do the recording."""

import gc
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel_detr.backend import Backend, Forward, TensorFunction
from accel_detr.common.autocast import autocast
from accel_detr.common.locks import PerProcessLock
from accel_detr.common.tensors import map_tensors, with_tensors
from accel_detr.engine import call_state
from accel_detr.engine.graphs import memory
from accel_detr.engine.graphs.capture_checks import CaptureError, Recording
from accel_detr.errors import InputError, one_line

LIMIT_VARIABLE = "ACCEL_DETR_MAX_GRAPHS"
#: On an accelerator, `Detector` pads DETR's pictures to 10 canvases, with or without a mask, and 4 batch sizes.
_LIMIT_ON_HOST, _LIMIT_ON_DEVICE = 16, 80
#: A graph makes room only after this many calls without it, so more shapes than graphs cannot cause endless captures.
IDLE_CALLS = 256
_REMEMBERED_SHAPES = 1024
#: Another thread can spoil a capture, and so can a passing lack of memory.
_ATTEMPTS = 2
_NO_KEY = "an argument is no tensor, number or text, or a profiler, a mode or a graph of the caller's is watching"

_one_capture_at_a_time = PerProcessLock()


def graph_limit(backend: Backend) -> int:
    default = _LIMIT_ON_HOST if backend.replays_on_host else _LIMIT_ON_DEVICE
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(default)
    if not text.isdecimal() or not int(text):
        raise InputError(f"{LIMIT_VARIABLE} is {text!r}. Make it a whole number of 1 or more.")
    return int(text)


@dataclass
class _Graph:
    replay: TensorFunction
    outputs: Any  # as returned during the capture; each replay's tensors take their places
    operands: Any  # a graph holds addresses only, so this keeps what it reads alive
    last_used: int = 0


@dataclass
class _Shape:
    """A shape of inputs that has run, and has no graph."""

    calls: int = 0
    attempts_left: int = _ATTEMPTS
    failure: str = ""


class GraphCache:
    """Graphs for one state of a model's weights. Its owner drops it when they change.

    A shape runs plainly the first time, which prepares weights and kernels and lets bad input raise as usual. It is
    captured when it comes again, or after more `plain_calls` than one.
    """

    def __init__(
        self,
        backend: Backend,
        operands: Callable[[], Any],
        compiled: bool,
        on_failure: Callable[[str], None] = lambda reason: None,
        on_close: Callable[[str], None] = lambda reason: None,
        plain_calls: int = 1,
    ) -> None:
        self._backend, self._operands, self._compiled, self._on_failure = backend, operands, compiled, on_failure
        self._on_close = on_close
        self._limit, self._plain_calls = graph_limit(backend), plain_calls
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: OrderedDict[Hashable, _Shape] = OrderedDict()
        self._cast_weights: dict[Hashable, Tensor] | None = {}
        self._lock = PerProcessLock()
        self._calls = 0
        self.replays = 0
        #: Why the latest call was not replayed.
        self.obstacle: str | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def replays_held(self) -> list[TensorFunction]:
        """Return what the backend made of each graph, the most recently used first."""
        with self._lock():
            return [graph.replay for graph in sorted(self._graphs.values(), key=lambda graph: -graph.last_used)]

    def clear(self) -> None:
        with self._lock():
            self._graphs.clear()
            self._seen.clear()

    def close(self, reason: str) -> None:
        self._on_close(reason)

    def __call__(self, forward: Forward, arguments: dict[str, Any], device: torch.device, settings: Hashable) -> Any:
        """Return `forward(**arguments)` in tensors of the caller's own. `settings` is whatever else changes it."""
        key, tensors = self._key(arguments, device, settings)
        if key is None:
            self.obstacle = _NO_KEY
            return forward(**arguments)
        if self._backend.replays_on_host:
            return self._call_on_host(key, forward, arguments, tensors, device)
        with self._lock():
            if key in self._graphs and not torch.is_inference_mode_enabled():
                return self._replay(self._graphs[key], tensors)
        with _replayable_state(device):
            with self._lock():
                obstacle = None if key in self._graphs else self._try_to_add(key, forward, arguments, tensors, device)
                if obstacle is None:
                    return self._replay(self._graphs[key], tensors)
                self._calls += 1
                self.obstacle = obstacle
            outputs = forward(**arguments)
        with self._lock():
            self._note(key)
        return outputs

    def _call_on_host(
        self, key: Hashable, forward: Forward, arguments: dict[str, Any], tensors: list[Tensor], device: torch.device
    ) -> Any:
        """Replay, record or run the call, without making another thread wait for that."""
        with self._lock():
            graph = self._graphs.get(key)
            if graph is not None:
                self._count_replay(graph)
        if graph is not None:
            return with_tensors(graph.outputs, graph.replay(tensors))

        with _replayable_state(device):
            recorded = self._record_on_host(key, forward, arguments, tensors, device)
            outputs = forward(**arguments) if isinstance(recorded, str) else recorded.outputs
        with self._lock():
            if isinstance(recorded, str):
                self._calls += 1
                self.obstacle = recorded
                self._note(key)
            else:  # the recorded call's results are the caller's, and the graph needs only their structure
                recorded.outputs = map_tensors(lambda tensor: tensor.new_empty(0), outputs)
                self._add(key, recorded)
                self._count_replay(recorded)
        return outputs

    def _record_on_host(
        self, key: Hashable, forward: Forward, arguments: dict[str, Any], tensors: list[Tensor], device: torch.device
    ) -> _Graph | str:
        """Return a new graph for the call, or the reason that it gets none this time."""
        with self._lock():
            shape = self._shape_to_capture(key)
        if isinstance(shape, str):
            return shape
        turn = _one_capture_at_a_time()
        if not turn.acquire(blocking=False):
            return "another thread is recording a graph"
        try:
            return self._try_to_capture(shape, forward, arguments, tensors, device)
        finally:
            turn.release()

    def replay_if_captured(self, arguments: dict[str, Any], device: torch.device, settings: Hashable) -> Any:
        """Return the outputs from a graph that the call has already, or else None."""
        key, tensors = self._key(arguments, device, settings)
        with self._lock():
            if key not in self._graphs:
                return None
            with _replayable_state(device) if torch.is_inference_mode_enabled() else nullcontext():
                return self._replay(self._graphs[key], tensors)

    def replay(self, forward: Forward, arguments: dict[str, Any], device: torch.device, settings: Hashable) -> Any:
        """Return the outputs from a graph, or None if the call gets no graph."""
        key, tensors = self._key(arguments, device, settings)
        if key is None:
            self.obstacle = _NO_KEY
            return None
        with _replayable_state(device), self._lock():
            self.obstacle = None if key in self._graphs else self._try_to_add(key, forward, arguments, tensors, device)
            if self.obstacle is None:
                return self._replay(self._graphs[key], tensors)
            self._calls += 1
            self._note(key)
        return None

    def _note(self, key: Hashable) -> None:
        self._seen.setdefault(key, _Shape()).calls += 1
        if len(self._seen) > _REMEMBERED_SHAPES:
            self._seen.popitem(last=False)

    def _key(self, arguments: dict[str, Any], device: torch.device, settings: Hashable) -> tuple[Any, list[Tensor]]:
        tensors: list[Tensor] = []
        signature, numerics = _signature(arguments, tensors), self._backend.graph_settings()
        if signature is None or numerics is None or not tensors:
            return None, tensors
        return (signature, settings, numerics, _autocast_type(device)), tensors

    def _count_replay(self, graph: _Graph) -> None:
        self._calls += 1
        self.replays += 1
        graph.last_used, self.obstacle = self._calls, None

    def _replay(self, graph: _Graph, tensors: list[Tensor]) -> Any:
        self._count_replay(graph)
        copies = [output.clone() for output in graph.replay(tensors)]
        self._backend.mark_step()  # lazy copies must be made before the next replay
        return with_tensors(graph.outputs, copies)

    def _try_to_add(
        self, key: Hashable, forward: Forward, arguments: dict[str, Any], tensors: list[Tensor], device: torch.device
    ) -> str | None:
        """Try to capture a graph for the call. Return None on success, or the reason that it gets none this time."""
        shape = self._shape_to_capture(key)
        if isinstance(shape, str):
            return shape
        memory.note_holder(self, device)
        with _one_capture_at_a_time(), _without_garbage_collection():
            graph = self._try_to_capture(shape, forward, arguments, tensors, device)
        if isinstance(graph, str):
            return graph
        self._add(key, graph)
        return None

    def _shape_to_capture(self, key: Hashable) -> _Shape | str:
        """Return what is known of the call's shape if it is time to capture that, or else the reason."""
        shape = self._seen.get(key)
        if shape is None or shape.calls < self._plain_calls:
            if self._plain_calls == 1:
                return "a shape is captured at its second call"
            return f"a shape is captured after {self._plain_calls} calls"
        if not shape.attempts_left:
            return shape.failure
        if not self._has_room():
            return f"{self._limit} other shapes hold the graphs; pad images to fewer sizes, or raise {LIMIT_VARIABLE}"
        return shape

    def _try_to_capture(
        self, shape: _Shape, forward: Forward, arguments: dict[str, Any], tensors: list[Tensor], device: torch.device
    ) -> _Graph | str:
        """Return a new graph, or why the capture failed."""
        try:
            return self._capture(forward, arguments, tensors, device)
        except Exception as error:  # the same call has worked before, so the fault is the capture's
            shape.attempts_left = 0 if isinstance(error, CaptureError) else shape.attempts_left - 1
            sides = "x".join(map(str, tensors[0].shape))
            shape.failure = f"the capture failed ({one_line(error)}) for inputs of shape {sides}"
        if not shape.attempts_left:
            self._on_failure(shape.failure)
        return shape.failure

    def _has_room(self) -> bool:
        idle = (self._calls - graph.last_used >= IDLE_CALLS for graph in self._graphs.values())
        return len(self._graphs) < self._limit or any(idle)

    def _add(self, key: Hashable, graph: _Graph) -> None:
        if len(self._graphs) >= self._limit:
            del self._graphs[min(self._graphs, key=lambda other: self._graphs[other].last_used)]
        self._graphs[key] = graph

    def _capture(
        self, forward: Forward, arguments: dict[str, Any], tensors: list[Tensor], device: torch.device
    ) -> _Graph:
        outputs = None
        held: dict[Hashable, Any] = {}

        def function(inputs: Sequence[Tensor]) -> list[Tensor]:
            nonlocal outputs
            # torch.compile would trace the mode, and compile again.
            checks = nullcontext() if self._compiled else Recording(device, self._cast_weights)
            with checks, call_state.changed(held_constants=held):
                outputs = forward(**with_tensors(arguments, inputs))
            results: list[Tensor] = []
            if _signature(outputs, results) is None:
                raise CaptureError("the model returns an object that cannot be copied")
            return results

        sibling = next(iter(self.replays_held()), None)
        # A graph writes each later call's inputs into these, so they must not be the caller's.
        replay = self._backend.capture(function, [tensor.clone() for tensor in tensors], sibling)
        return _Graph(replay, outputs, (self._operands(), held))


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection, since collecting an old graph in the middle of a capture would spoil it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def _replayable_state(device: torch.device) -> Iterator[None]:
    """Turn off inference mode, gradients and autocast's cache, so that a graph can be captured and replayed.

    Buffers made in inference mode cannot be written outside it, and autocast frees its cached casts on exit.
    """
    dtype = _autocast_type(device)
    with torch.inference_mode(False), torch.no_grad(), autocast(device.type, dtype, False) if dtype else nullcontext():
        yield


def _signature(value: Any, tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """Return a key for everything about `value` but its tensors' contents, or None for an unknown type.

    The tensors are appended to `tensors`.
    """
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
    parts = tuple([_signature(item, tensors) for item in items])
    return None if None in parts else (type(value), names, parts)
