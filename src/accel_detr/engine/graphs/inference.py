"""Sends a model's inference call through its graphs."""

import warnings
from collections.abc import Hashable
from operator import is_
from typing import Any

import torch
from torch import nn

from accel_detr.backend import Forward
from accel_detr.engine import gate, requested_outputs
from accel_detr.engine.graphs.cache import GraphCache
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import Notice

# These calls take transformers' own forward, or the loss.
_NOT_REPLAYED = ("labels", "encoder_outputs", "inputs_embeds")


def run_through_graphs(model: Any, forward: Forward, arguments: dict[str, Any], device: torch.device) -> Any:
    """Return the forward's outputs, from a graph where the call can have one."""
    runtime: Runtime = model._runtime
    for name in _NOT_REPLAYED:
        if arguments.get(name) is not None:
            runtime.graph_obstacle = f"the call has {name}"
            return forward(**arguments)
    graphs = runtime.cache.get(model, ("graphs", runtime.compile), lambda: _new_graphs(model, runtime))
    if isinstance(graphs, str):
        runtime.graph_obstacle = graphs
        return forward(**arguments)
    outputs = graphs(forward, arguments, device, (_settings_of(model.config, graphs), requested_outputs.names()))
    runtime.graph_obstacle = graphs.obstacle
    return outputs


def _settings_of(config: Any, graphs: GraphCache) -> Hashable:
    """Return the config's plain values. Forwards read them on every call, such as how many queries to select."""
    (values, settings), now = graphs.config_reading, vars(config)
    if len(values) != len(now) or not all(map(is_, values, now.values())):
        settings = frozenset(item for item in now.items() if type(item[1]) in (bool, int, float))
        graphs.config_reading = list(now.values()), settings
    return settings


def _new_graphs(model: nn.Module, runtime: Runtime) -> GraphCache | str:
    """Return an empty cache of graphs, or the reason that the model can have none."""
    for name, module in model.named_modules():
        # transformers' own hooks only collect outputs, and a replay refreshes those.
        if module is not model:
            obstacle = gate.obstacle_inside(module, harmless=("transformers.",))
            if obstacle:
                warnings.warn(f"accel_detr: graphs are paused while {name} {obstacle}.", Notice, stacklevel=1)
                return f"{name} {obstacle}"
    # A replay may still be running when a parameter gets other data, so a graph owns the memory that it reads.
    weights = []
    if runtime.backend.runs_ahead:
        weights = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]

    def operands() -> Any:
        return weights, [value for value in runtime.cache.values() if not isinstance(value, GraphCache)]

    return GraphCache(runtime.backend, operands, runtime.compile, runtime.notice_failed_capture)
