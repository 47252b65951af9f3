"""Sends a model's inference call through its graphs."""

import warnings
from collections.abc import Hashable
from operator import is_
from typing import Any

import torch
from torch import nn

from accel_detr.backend import Forward
from accel_detr.engine import gate, requested_outputs
from accel_detr.engine.graphs.attributes import Attributes, is_number
from accel_detr.engine.graphs.cache import GraphCache
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import Notice

# These calls take transformers' own forward, or the loss.
_NOT_REPLAYED = ("labels", "encoder_outputs", "inputs_embeds")
#: On a CPU, a recording costs what about this many replays save. So sizes that come only a few times get no graph.
_PLAIN_CALLS_BY_DEFAULT = 7
_KNOWN_PACKAGES = ("torch.", "transformers.", "timm.", "torchvision.", "peft.")


def run_through_graphs(model: Any, forward: Forward, arguments: dict[str, Any], device: torch.device) -> Any:
    """Return the forward's outputs, from a graph where the call can have one."""
    runtime: Runtime = model._runtime
    for name in _NOT_REPLAYED:
        if arguments.get(name) is not None:
            runtime.graph_obstacle = f"the call has {name}"
            return forward(**arguments)
    if not runtime.keeps_weights:
        runtime.graph_obstacle = "the model is set up to run once"
        return forward(**arguments)
    outputs = _replay_while_checking(model, arguments, device) if runtime.backend.runs_ahead else None
    if outputs is not None:
        runtime.graph_obstacle = None
        return outputs
    graphs = runtime.cache.get(model, ("graphs", runtime.compile), lambda: _new_graphs(model, runtime))
    if isinstance(graphs, str):
        runtime.graph_obstacle = graphs
        return forward(**arguments)
    graphs.forget_if_attributes_changed(model)
    outputs = graphs(forward, arguments, device, graphs.settings_of(model.config))
    graphs.accept_first_calls_changes(model)
    runtime.graph_obstacle = graphs.obstacle
    return outputs


def _replay_while_checking(model: Any, arguments: dict[str, Any], device: torch.device) -> Any:
    """Start the call's graph, and check the model while the device works. That takes a third as long as a small model.

    Return the outputs, or None if the call has no graph yet or the model has changed.
    """
    cached = model._runtime.cache.unchecked(model, ("graphs", model._runtime.compile))
    if cached is None:
        return None
    graphs, is_current = cached
    if isinstance(graphs, str):  # the reason that there are none
        return None
    outputs = graphs.replay_if_captured(arguments, device, graphs.settings_of(model.config))
    if outputs is None or not is_current() or graphs.have_attributes_changed():
        return None
    return outputs


class InferenceGraphs(GraphCache):
    """A model's graphs. They also watch the plain values that forwards read on every call, and that a graph freezes."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        # A replay may still be running when a parameter gets other data, so a graph owns the memory that it reads.
        weights = []
        if runtime.backend.runs_ahead:
            weights = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]

        def operands() -> Any:
            return weights, [value for value in runtime.cache.values() if not isinstance(value, GraphCache)]

        super().__init__(
            runtime.backend,
            operands,
            runtime.compile,
            runtime.notice_failed_capture,
            runtime.stop_graphs,
            plain_calls_before_capture(runtime),
        )
        self._config_reading: tuple[list[Any], Hashable] = [], None
        self._attributes = Attributes(model)

    def settings_of(self, config: Any) -> Hashable:
        """Return the config's numbers, such as how many queries to select, and the outputs that are asked for."""
        (values, settings), now = self._config_reading, vars(config)
        if len(values) != len(now) or not all(map(is_, values, now.values())):
            settings = frozenset(item for item in now.items() if is_number(item[1]))
            self._config_reading = list(now.values()), settings
        return settings, requested_outputs.names()

    def have_attributes_changed(self) -> bool:
        return self._attributes.have_changed()

    def forget_if_attributes_changed(self, model: nn.Module) -> None:
        """Drop the graphs if an attribute has changed, such as the layer at which D-FINE's decoder ends."""
        if self._attributes.have_changed():
            self.clear()
            self._attributes = Attributes(model)

    def accept_first_calls_changes(self, model: nn.Module) -> None:
        """Take the attributes as the first call has left them. Gaudi's bridge marks each module when it first runs."""
        if self._calls == 1 and self._attributes.have_changed():
            self._attributes = Attributes(model)


def plain_calls_before_capture(runtime: Runtime) -> int:
    """Return how often a shape runs plainly before it is captured."""
    return _PLAIN_CALLS_BY_DEFAULT if _is_by_default_on_host(runtime) else 1


def _is_by_default_on_host(runtime: Runtime) -> bool:
    return runtime.backend.replays_on_host and not runtime.asked_for_graphs


def _new_graphs(model: nn.Module, runtime: Runtime) -> InferenceGraphs | str:
    """Return an empty cache of graphs, or the reason that the model can have none."""
    is_by_default = _is_by_default_on_host(runtime)
    for name, module in model.named_modules():
        if is_by_default and not type(module).__module__.startswith(_KNOWN_PACKAGES):
            return f"{name or 'the model'} is of a class of your own, whose Python a graph would skip; pass graphs=True"
        # transformers' own hooks only collect outputs, and a replay refreshes those.
        obstacle = None if module is model else gate.obstacle_inside(module, harmless=("transformers.",))
        if obstacle:
            if not is_by_default:
                warnings.warn(f"accel_detr: graphs are paused while {name} {obstacle}.", Notice, stacklevel=1)
            return f"{name} {obstacle}"
    return InferenceGraphs(model, runtime)
