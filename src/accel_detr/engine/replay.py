"""Sends a model's inference call through its graphs."""

import warnings
from collections.abc import Hashable
from operator import is_
from typing import Any

import torch
from torch import nn

from accel_detr.backend import Forward
from accel_detr.engine import gate, wanted
from accel_detr.engine.gate import FastPath
from accel_detr.engine.graphs import GraphCache, HeadStart
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import Notice

# These calls take transformers' own forward, or the loss.
_NOT_REPLAYED = ("labels", "encoder_outputs", "inputs_embeds")


def start_early(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> HeadStart | None:
    """Checking the weights and settings takes up to a millisecond, so the device starts first."""
    runtime: Runtime = model._runtime
    if not (runtime.graphs and runtime.backend.runs_ahead and gate.allows(FastPath.KERNEL)):
        return None
    known = runtime.cache.unchecked(model, ("graphs", runtime.compile))
    if not isinstance(known, GraphCache) or runtime.backend.is_capturing():
        return None
    return known.start((args, kwargs, wanted.names_now()))


def run_through_graphs(
    model: Any, forward: Forward, arguments: dict[str, Any], device: torch.device, head_start: HeadStart | None = None
) -> Any:
    runtime: Runtime = model._runtime
    for name in _NOT_REPLAYED:
        if arguments.get(name) is not None:
            runtime.graph_obstacle = f"the call has {name}"
            return forward(**arguments)
    graphs = runtime.cache.get(model, ("graphs", runtime.compile), lambda: _new_graphs(model, runtime))
    if isinstance(graphs, str):
        runtime.graph_obstacle = graphs
        return forward(**arguments)
    outputs = graphs(forward, arguments, device, (_settings_of(model.config, graphs), wanted.names_now()), head_start)
    runtime.graph_obstacle = graphs.obstacle
    return outputs


def _settings_of(config: Any, graphs: GraphCache) -> Hashable:
    """Forwards read their config on every call: what to return, and how many queries to select."""
    (values, settings), now = graphs.config_reading, vars(config)
    if len(values) != len(now) or not all(map(is_, values, now.values())):
        settings = frozenset(item for item in now.items() if type(item[1]) in (bool, int, float))
        graphs.config_reading = list(now.values()), settings
    return settings


def _new_graphs(model: nn.Module, runtime: Runtime) -> GraphCache | str:
    """Or why there can be none."""
    for name, module in model.named_modules():
        # transformers' own hooks only collect outputs, and a replay refreshes those.
        if module is not model and (obstacle := gate.obstacle_inside(module, harmless=("transformers.",))):
            warnings.warn(f"accel_detr: graphs are paused while {name} {obstacle}.", Notice, stacklevel=1)
            return f"{name} {obstacle}"
    # A stale graph runs once more, so it must own the memory of the weights that it was captured with.
    weights = [t.detach() for t in (*model.parameters(), *model.buffers())] if runtime.backend.runs_ahead else []

    def operands() -> Any:
        return weights, [value for value in runtime.cache.values() if not isinstance(value, GraphCache)]

    return GraphCache(runtime.backend, operands, runtime.compile, runtime.notice_failed_capture)
