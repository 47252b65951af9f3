"""Sends a model's inference call through its graphs."""

import warnings
from typing import Any

import torch
from torch import nn

from accel_detr.backend import Forward
from accel_detr.engine import gate
from accel_detr.engine.fusion.plan import Plan
from accel_detr.engine.graphs import CaptureError, GraphCache
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import Notice

# These calls take transformers' own forward, or the loss.
_NOT_REPLAYED = ("labels", "encoder_outputs", "inputs_embeds")


def run_through_graphs(model: Any, forward: Forward, arguments: dict[str, Any], device: torch.device) -> Any:
    runtime: Runtime = model._runtime
    if any(arguments.get(name) is not None for name in _NOT_REPLAYED):
        return forward(**arguments)
    graphs = runtime.cache.get(model, ("graphs", runtime.compile), lambda: _new_graphs(model, runtime))
    if graphs is None:
        return forward(**arguments)
    # Forwards read their config on every call: what to return, and how many queries to select.
    settings = tuple([item for item in vars(model.config).items() if type(item[1]) in (bool, int, float)])
    try:
        return graphs(forward, arguments, device, settings)
    except CaptureError as error:
        reason = str(error)
    runtime.graphs = False
    runtime.cache.drop()
    runtime.decline("graphs", reason)
    return forward(**arguments)


def _new_graphs(model: nn.Module, runtime: Runtime) -> GraphCache | None:
    for name, module in model.named_modules():
        # transformers' own hooks only collect outputs, and a replay refreshes those.
        if module is not model and (obstacle := gate.obstacle_inside(module, harmless=("transformers.",))):
            warnings.warn(f"accel_detr: graphs are paused while {name} {obstacle}.", Notice, stacklevel=1)
            return None
    cache = runtime.cache
    return GraphCache(runtime.backend, lambda: [v for v in cache.values() if isinstance(v, Plan)], runtime.compile)
