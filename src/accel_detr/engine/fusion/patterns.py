"""Merges the norms, parallel branches, residuals, activations, scales and paddings of a trace into its convolutions."""

from typing import Any

from torch import nn

from accel_detr.engine import gate
from accel_detr.engine.fusion import concatenations, folding
from accel_detr.engine.fusion.trace import Graph, Node
from accel_detr.engine.overrides import stock_class

#: The steps that call a module which may edit its input in place.
_MAY_EDIT = ("opaque", "activation")


def fuse(graph: Graph) -> Graph:
    """Merge steps into the graph's convolutions, in place, and return the graph.

    Each merged convolution takes the position of the last step that it absorbed.
    """
    for node in list(graph.nodes):
        convs = [source for source in node.inputs if _can_absorb(graph, source, node)]
        if convs and _absorb(graph, convs, node):
            _replace(graph, node, convs[0])
    concatenations.rejoin_slices(graph)
    _hand_affines_on(graph)
    return graph


def _absorb(graph: Graph, convs: list[Node], node: Node) -> bool:
    """Make the step a part of the first of these convolutions, which it reads. Return whether it fits there."""
    convs.sort(key=_is_finished)  # a sum before an activation leaves room for the steps after it
    conv = convs[0]
    has_residual = len(conv.inputs) > 1
    if node.kind == "activation" and not _is_finished(conv):
        conv.activation = folding.activation_of(node.module)
        return True
    if node.kind == "affine" and conv.affine is None and not conv.adds_last:
        conv.affine = node.module
        return True
    is_bare = not (has_residual or _is_finished(conv)) and len(conv.branches) == 1 and conv.branches[0][1] is None
    if node.kind == "norm" and is_bare:
        conv.branches = [(conv.branches[0][0], node.module)]
        return True
    if node.kind == "add" and not has_residual:
        _absorb_sum(graph, convs, node)
        return True
    return False


def _absorb_sum(graph: Graph, convs: list[Node], add: Node) -> None:
    """Give the first convolution the sum's other term: as a parallel branch if it is one, and else as a residual."""
    conv = convs[0]
    if len(convs) == 2 and not any(map(_is_finished, convs)) and _are_parallel(*convs):
        conv.branches = sorted(conv.branches + convs[1].branches, key=lambda b: b[0].kernel_size, reverse=True)
        graph.nodes.remove(convs[1])
        return
    conv.adds_last = _is_finished(conv)
    conv.inputs += [source for source in add.inputs if source is not conv]


def _hand_affines_on(graph: Graph) -> None:
    """Move a scale and shift into the weights of the convolutions that read its result, where they have no padding.

    There it costs no work on any backend, and the zeros of a ReLU before it stay zeros.
    """

    def can_take(reader: Node, conv: Node) -> bool:
        if reader.kind != "conv" or conv in reader.inputs[1:]:
            return False
        return not any(any(branch.padding) for branch, _ in reader.branches)

    for conv in graph.of_kind("conv"):
        readers = graph.readers(conv)
        if conv.affine is None or conv.adds_last or conv in graph.outputs:
            continue
        if all(can_take(reader, conv) for reader in readers):
            for reader in readers:
                reader.input_affine = conv.affine
            conv.affine = None


def _is_finished(conv: Node) -> bool:
    """Tell whether the convolution has absorbed a step that comes after its sums."""
    return conv.activation is not None or conv.affine is not None


def absorb_padding(graph: Graph) -> None:
    """Let convolutions and pooling read the source of a padding, as if the zeros were there."""
    for pad in graph.of_kind("pad"):
        source = pad.inputs[0]
        if _may_be_edited(graph.nodes, source) or _may_be_edited(graph.nodes, pad):
            continue
        for reader in graph.readers(pad):
            if reader.kind in ("conv", "pool") and reader.inputs[0] is pad and not any(reader.extra_padding):
                reader.inputs[0], reader.extra_padding = source, pad.extra_padding
    graph.remove_unread("pad")


def is_private(graph: Graph, value: Node) -> bool:
    """Tell whether only fused convolutions read the value, directly or after steps that move or pool its pixels."""

    def passes_on(reader: Node) -> bool:
        is_plain = reader.kind in ("cat", "slice", "pad", "pool") or _pools(reader)
        return is_plain and is_private(graph, reader)

    readers = graph.readers(value)
    return value not in graph.outputs and all(r.kind in ("conv", "map") or passes_on(r) for r in readers)


def _pools(node: Node) -> bool:
    return stock_class(node.module) in (nn.MaxPool2d, nn.AvgPool2d) and not gate.is_intercepted(node.module)


def may_overwrite_residual(graph: Graph, conv: Node) -> bool:
    """Tell whether the convolution is the last reader of its residual, which only fused convolutions have seen."""
    if len(conv.inputs) < 2:
        return False
    source, residual = conv.inputs
    readers = graph.readers(residual)
    has_aliases = any(reader.kind in ("cat", "slice") for reader in readers)
    is_own = residual.kind == "conv" and is_private(graph, residual) and not has_aliases
    return is_own and readers[-1] is conv and residual is not source


def may_overwrite_first_term(graph: Graph, add: Node) -> bool:
    """Tell whether the sum's first term is a fused convolution's result that nothing else reads."""
    first = add.inputs[0]
    return first.kind == "conv" and first not in graph.outputs and graph.readers(first) == [add]


def _can_absorb(graph: Graph, conv: Node, reader: Node) -> bool:
    if conv.kind != "conv" or conv in graph.outputs or graph.readers(conv) != [reader]:
        return False
    if _is_finished(conv) and not graph.is_for_inference:
        return False
    # The convolution will run later than it did, so nothing in between may be able to edit its inputs.
    between = graph.nodes[graph.nodes.index(conv) + 1 : graph.nodes.index(reader)]
    return not any(_may_be_edited(between, source) for source in conv.inputs)


def _may_be_edited(steps: list[Node], value: Node) -> bool:
    return any(step.kind in _MAY_EDIT and _owner(step.inputs[0]) is _owner(value) for step in steps)


def _owner(value: Node) -> Node:
    """Return the value whose memory this one lies in."""
    return _owner(value.inputs[0]) if value.kind == "slice" else value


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
