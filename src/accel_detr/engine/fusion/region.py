"""Modules that run a fused plan where they may, and else their stock forward."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.common.precision import Precision
from accel_detr.engine import gate
from accel_detr.engine.fusion import patterns
from accel_detr.engine.fusion.plan import NotATensorError, Plan
from accel_detr.engine.fusion.trace import Graph, trace
from accel_detr.engine.gate import FastPath
from accel_detr.engine.overrides import Override, WatchesWeights, install
from accel_detr.engine.runtime import Runtime


class Region(WatchesWeights):
    """A module that runs as a fused plan where it may, and otherwise runs its stock forward.

    Regions nest. The outermost one that runs covers those inside it, except any that has to be called, such as a block
    with a hook; that one then makes a plan of its own.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = (self._plan_for(args[0]) or self._learning_plan(args[0])) if len(args) == 1 and not kwargs else None
        if plan is not None:
            try:
                return plan(args[0], self._runtime.is_observed)
            except NotATensorError:
                pass
        output = super().forward(*args, **kwargs)
        if not torch.compiler.is_compiling() and any(isinstance(child, nn.BatchNorm2d) for child in self.children()):
            _protect_gradient(output)
        return output

    def _plan_for(self, x: Any, last_only: bool = False) -> Plan | None:
        runtime = self._runtime
        if not gate.allows(FastPath.PREPARED, self):
            if torch.is_grad_enabled() and not gate.is_being_recorded():
                runtime.cache.drop()
            return None
        if not (type(x) is Tensor and x.ndim == 4 and x.is_floating_point() and x.numel() > 0):
            return None
        precision = runtime.precision.in_effect(x.device)
        return runtime.cache.get(self, (precision, last_only), lambda: self._make_plan(x.device, precision, last_only))

    def _learning_plan(self, x: Any) -> Plan | None:
        """Return a plan that supports gradients, or None.

        It is traced for each call, which costs little beside a large input.
        """
        backend = self._runtime.backend
        if not (gate.allows_learning() and type(x) is Tensor and x.ndim == 4 and backend.fuses_learning(x)):
            return None
        graph = trace(self, lambda child: isinstance(child, Region), learning=True)
        return None if graph is None else Plan(patterns.fuse(graph), backend, x.device, learns=True)

    def _make_plan(self, device: torch.device, precision: Precision, last_only: bool) -> Plan | None:
        graph = _fused_graph(self)
        if graph is not None and last_only:
            graph = replace(graph, outputs=graph.outputs[-1:], container=None)
        runtime = self._runtime
        return None if graph is None else Plan(graph, runtime.backend, device, precision, False, runtime.keeps_weights)


def last_output(module: nn.Module, x: Tensor) -> Tensor | None:
    """Return `module(x)[-1]`, freeing the other outputs early, or None if the module has to be called."""
    plan = module._plan_for(x, True) if isinstance(module, Region) and gate.allows(FastPath.SHORTCUT, module) else None
    with suppress(NotATensorError):
        return plan(x, module._runtime.is_observed) if plan else None  # type: ignore[arg-type, union-attr]
    return None


def _protect_gradient(output: Any) -> None:
    """Make the output's gradient contiguous, for a batch of one on the CPU.

    There, torch's batch norm misreads a transposed gradient, which RT-DETR's decoder sends it.
    """
    at_risk = isinstance(output, Tensor) and output.requires_grad and output.is_cpu and output.shape[0] == 1
    if at_risk and output.is_contiguous():
        output.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())


def _fused_graph(module: nn.Module, assume_eval: bool = False) -> Graph | None:
    graph = trace(module, lambda child: isinstance(child, Region), assume_eval)
    return None if graph is None else patterns.fuse(graph)


def install_regions(module: nn.Module, runtime: Runtime) -> bool:
    """Make a region of every traceable module that holds a convolution. Return whether `module` holds one."""
    holds_conv = [install_regions(child, runtime) for child in module.children()]
    if any(holds_conv) and not isinstance(module, Override) and len(inspect.signature(module.forward).parameters) == 1:
        graph = trace(module, enter=lambda child: False, assume_eval=True)
        if graph is not None:
            install(module, runtime, Region)
    return any(holds_conv) or isinstance(module, nn.Conv2d)


@dataclass(frozen=True)
class Census:
    convolutions: int  # in the whole model
    fused: int
    folded_norms: int
    residuals: int
    activations: int
    merged_branches: int
    prepared: int  # fused convolutions whose weights are in the cache right now


def census(model: nn.Module, runtime: Runtime) -> Census:
    """Count what inference would fuse in the model as it is now."""
    nodes = [node for graph in _graphs(model) for node in graph.nodes if node.kind == "conv"]
    plans = [plan for plan in runtime.cache.values() if isinstance(plan, Plan)]
    return Census(
        convolutions=sum(isinstance(module, nn.Conv2d) for module in model.modules()),
        fused=len({conv for node in nodes for conv, _ in node.branches}),
        folded_norms=sum(norm is not None for node in nodes for _, norm in node.branches),
        residuals=sum(len(node.inputs) > 1 for node in nodes),
        activations=sum(node.activation is not None for node in nodes),
        merged_branches=sum(len(node.branches) - 1 for node in nodes),
        prepared=len({conv for plan in plans for conv in plan.convolution_ids}),
    )


def _graphs(module: nn.Module) -> Iterator[Graph]:
    graph = _fused_graph(module, assume_eval=True) if isinstance(module, Region) else None
    if graph is not None:
        yield graph
    called = module.children() if graph is None else (node.module for node in graph.nodes if node.kind == "opaque")
    for child in called:
        yield from _graphs(child)
