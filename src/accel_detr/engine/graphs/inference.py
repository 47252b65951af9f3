"""Sends a model's inference call through its graphs."""

import warnings
from collections.abc import Hashable
from inspect import isroutine
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.backend import Forward
from accel_detr.engine import gate, requested_outputs
from accel_detr.engine.graphs.cache import GraphCache
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import Notice

# These calls take transformers' own forward, or the loss.
_NOT_REPLAYED = ("labels", "encoder_outputs", "inputs_embeds")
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
    graphs = runtime.cache.get(model, ("graphs", runtime.compile), lambda: _new_graphs(model, runtime))
    if isinstance(graphs, str):
        runtime.graph_obstacle = graphs
        return forward(**arguments)
    graphs.forget_if_attributes_changed()
    outputs = graphs(forward, arguments, device, (graphs.settings_of(model.config), requested_outputs.names()))
    runtime.graph_obstacle = graphs.obstacle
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

        super().__init__(runtime.backend, operands, runtime.compile, runtime.notice_failed_capture)
        self._config_reading: tuple[list[Any], Hashable] = [], None
        # The weight cache watches what matters of torch's own layers.
        states = [vars(module) for module in model.modules() if not type(module).__module__.startswith("torch.")]
        watched = [(state, name) for state in states for name, value in state.items() if _is_setting(name, value)]
        self._states, self._names = [state for state, _ in watched], [name for _, name in watched]
        self._attributes = self._read_attributes()

    def settings_of(self, config: Any) -> Hashable:
        """Return the config's plain values, such as how many queries to select."""
        (values, settings), now = self._config_reading, vars(config)
        if len(values) != len(now) or not all(map(is_, values, now.values())):
            settings = frozenset(item for item in now.items() if type(item[1]) in (bool, int, float))
            self._config_reading = list(now.values()), settings
        return settings

    def forget_if_attributes_changed(self) -> None:
        """Drop the graphs if a module's attribute was set anew, such as the layer at which D-FINE's decoder ends."""
        now = self._read_attributes()
        if not all(map(is_, now, self._attributes)):
            self.clear()
            self._attributes = now

    def _read_attributes(self) -> list[Any]:
        return list(map(dict.get, self._states, self._names))


def _is_setting(name: str, value: Any) -> bool:
    is_plain = value is None or isinstance(value, bool | int | float | str | list | tuple | Tensor) or isroutine(value)
    return is_plain and name != "training" and not name.startswith("_")


def _new_graphs(model: nn.Module, runtime: Runtime) -> InferenceGraphs | str:
    """Return an empty cache of graphs, or the reason that the model can have none."""
    is_by_default = runtime.backend.replays_on_host and not runtime.asked_for_graphs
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
