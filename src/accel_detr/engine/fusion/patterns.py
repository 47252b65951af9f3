"""Merges the norms, parallel branches, residuals and activations of a trace into its convolutions."""

from typing import Any

from torch import nn

from accel_detr.engine import gate
from accel_detr.engine.fusion import folding
from accel_detr.engine.fusion.trace import Graph, Node
from accel_detr.engine.overrides import stock_class


def fuse(graph: Graph) -> Graph:
    """Merge steps into the graph's convolutions, in place, and return the graph.

    Each merged convolution takes the position of the last step that it absorbed.
    """
    for node in list(graph.nodes):
        convs = [source for source in node.inputs if _can_absorb(graph, source, node)]
        if not convs:
            continue
        conv = convs[0]
        if node.kind == "activation":
            conv.activation = folding.activation_of(node.module)
        elif len(conv.inputs) > 1:  # after the residual, only an activation fits
            continue
        elif node.kind == "norm" and len(conv.branches) == 1 and conv.branches[0][1] is None:
            conv.branches = [(conv.branches[0][0], node.module)]
        elif node.kind == "add" and len(convs) == 2 and _are_parallel(*convs):
            conv.branches = sorted(conv.branches + convs[1].branches, key=lambda b: b[0].kernel_size, reverse=True)
            graph.nodes.remove(convs[1])
        elif node.kind == "add":
            conv.inputs += [source for source in node.inputs if source is not conv]
        else:
            continue
        _replace(graph, node, conv)
    return graph


def is_private(graph: Graph, value: Node) -> bool:
    """Tell whether a fused convolution makes the value, and only fused ones read it, directly or after pooling."""

    def stays_inside(node: Node) -> bool:
        readers = graph.readers(node)
        return node not in graph.outputs and all(r.kind == "conv" or (_pools(r) and stays_inside(r)) for r in readers)

    return value.kind == "conv" and stays_inside(value)


def _pools(node: Node) -> bool:
    return stock_class(node.module) in (nn.MaxPool2d, nn.AvgPool2d) and not gate.is_intercepted(node.module)


def may_overwrite_residual(graph: Graph, conv: Node) -> bool:
    """Tell whether the convolution is the last reader of its residual, which only fused convolutions have seen."""
    if len(conv.inputs) < 2:
        return False
    source, residual = conv.inputs
    return is_private(graph, residual) and graph.readers(residual)[-1] is conv and residual is not source


def may_overwrite_first_term(graph: Graph, add: Node) -> bool:
    """Tell whether the sum's first term is a fused convolution's result that nothing else reads."""
    first = add.inputs[0]
    return first.kind == "conv" and first not in graph.outputs and graph.readers(first) == [add]


def _can_absorb(graph: Graph, conv: Node, reader: Node) -> bool:
    if conv.kind != "conv" or conv.activation or conv in graph.outputs or graph.readers(conv) != [reader]:
        return False
    # The convolution will run later than it did, so nothing in between may be able to edit its inputs.
    between = graph.nodes[graph.nodes.index(conv) + 1 : graph.nodes.index(reader)]
    return not any(step.kind in ("opaque", "activation") and step.inputs[0] in conv.inputs for step in between)


def _are_parallel(first: Node, second: Node) -> bool:
    """Tell whether two convolutions read the same input through kernels that nest, as in RepVGG."""
    if first.inputs != second.inputs:
        return False
    large, small = sorted((first.branches[0][0], second.branches[0][0]), key=lambda c: c.kernel_size, reverse=True)
    same = all(getattr(large, key) == getattr(small, key) for key in ("stride", "dilation", "groups", "out_channels"))
    return same and all(_nests(large, small, axis) for axis in (0, 1))


def _nests(large: Any, small: Any, axis: int) -> bool:
    margin, uneven = divmod(large.kernel_size[axis] - small.kernel_size[axis], 2)
    return margin >= 0 and not uneven and large.padding[axis] - small.padding[axis] == margin * large.dilation[axis]


def _replace(graph: Graph, old: Node, new: Node) -> None:
    graph.nodes.remove(new)
    graph.nodes[graph.nodes.index(old)] = new
    graph.outputs = [new if node is old else node for node in graph.outputs]
    for node in graph.nodes:
        node.inputs = [new if source is old else source for source in node.inputs]
