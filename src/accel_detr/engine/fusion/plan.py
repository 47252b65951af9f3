"""A fused graph, bound to one backend's convolutions and ready to run."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_detr.backend import Backend
from accel_detr.common.autocast import compute_dtype, without_autocast
from accel_detr.common.precision import Precision
from accel_detr.common.tensors import as_stock_lays_it_out
from accel_detr.engine.fusion import folding, patterns, with_gradients
from accel_detr.engine.fusion.trace import Graph, Node
from accel_detr.reference.convolution import FoldedConv


class NotATensorError(Exception):
    """A step returned something that the trace took for a tensor."""


class _Step(NamedTuple):
    run: Callable[..., Any]
    inputs: list[int]
    last_used: list[int]
    is_call: bool


class Plan:
    """The steps of a fused graph. `bind` gives the function that computes a node from its inputs."""

    def __init__(self, graph: Graph, bind: Callable[[Node], Callable[..., Any]]) -> None:
        slot = {node: index for index, node in enumerate(graph.nodes)}
        last_reader = {source: node for node in graph.nodes for source in node.inputs if source not in graph.outputs}
        self._steps = [
            _Step(
                bind(node),
                [slot[source] for source in node.inputs],
                [slot[source] for source in node.inputs if last_reader.get(source) is node],
                node.kind not in ("add", "conv"),
            )
            for node in graph.nodes[1:]
        ]
        self._outputs = [slot[node] for node in graph.outputs]
        self._container = graph.container
        self.convolution_ids = {id(conv) for node in graph.nodes for conv, _ in node.branches}

    @classmethod
    def for_inference(
        cls, graph: Graph, backend: Backend, device: torch.device, precision: Precision, keeps_weights: bool
    ) -> "Plan":
        bind = _bind if keeps_weights else _bind_at_each_call
        return cls(graph, lambda node: bind(node, graph, backend, device, precision))

    @classmethod
    def with_gradients(cls, graph: Graph, backend: Backend) -> "Plan":
        return cls(graph, lambda node: with_gradients.bind(node, backend))

    def __call__(self, x: Tensor, is_observed: bool = False) -> Any:
        """Run the plan on `x`. `is_observed` says that hooks may see its tensors, which then get the stock layout."""
        values: list[Any] = [x]
        for step in self._steps:
            inputs = [values[index] for index in step.inputs]
            if is_observed and step.is_call:
                inputs = [as_stock_lays_it_out(tensor) for tensor in inputs]
            values.append(step.run(*inputs))
            del inputs
            if not isinstance(values[-1], Tensor):
                raise NotATensorError
            for index in step.last_used:
                values[index] = None
        outputs = [values[index] for index in self._outputs]
        if is_observed:
            outputs = [as_stock_lays_it_out(tensor) for tensor in outputs]
        return outputs[0] if self._container is None else self._container(outputs)


def _add_to_first(first: Tensor, second: Tensor) -> Tensor:
    return first.add_(second) if (first.shape, first.dtype) == (second.shape, second.dtype) else first + second


def _bind_at_each_call(*arguments: Any) -> Callable[..., Any]:
    return lambda *inputs: _bind(*arguments)(*inputs)


def _bind(node: Node, graph: Graph, backend: Backend, device: torch.device, precision: Precision) -> Callable[..., Any]:
    if node.kind == "add":
        return _add_to_first if patterns.may_overwrite_first_term(graph, node) else operator.add
    if node.kind != "conv":
        return node.module
    dtype = compute_dtype(device, node.branches[0][0].weight.dtype)
    with without_autocast(device):
        folded = reduce(FoldedConv.plus, (folding.fold(conv, norm) for conv, norm in node.branches))
        folded = replace(
            folded, activation=node.activation, precision=precision, is_private=patterns.is_private(graph, node)
        )
        fused = backend.fuse_conv(folded.to(dtype))
    return partial(fused, overwrite_residual=True) if patterns.may_overwrite_residual(graph, node) else fused
