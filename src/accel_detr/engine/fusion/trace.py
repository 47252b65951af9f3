"""Records a one-tensor forward as a list of module calls and additions.

The forward runs on a placeholder, over throw-away copies of the module tree. Anything else that it does to the
placeholder raises, so a trace is either complete or refused. torch.fx is not used because it patches `nn.Module` for
the whole process while it traces, which breaks models that other threads are running.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import nn

from accel_detr.engine import gate
from accel_detr.engine.fusion import folding
from accel_detr.engine.overrides import stock_class
from accel_detr.reference.convolution import Activation


@dataclass(eq=False)
class Node:
    """One step, and the value that it makes. Only "conv" nodes use the fields after `module`."""

    kind: Literal["input", "conv", "norm", "activation", "add", "opaque"]
    inputs: list["Node"]  # for "conv": the input and, once fused, the residual
    module: Any = None
    branches: list[tuple[Any, Any]] = field(default_factory=list)  # (convolution, norm or None), summed
    activation: Activation | None = None


@dataclass
class Graph:
    nodes: list[Node]  # in running order; the first is the input
    outputs: list[Node]
    container: type | None  # list or tuple, if the forward returns several tensors

    def readers(self, value: Node) -> list[Node]:
        return [node for node in self.nodes for source in node.inputs if source is value]


class _UntraceableError(Exception):
    pass


class _Placeholder:
    def __init__(self, nodes: list[Node], node: Node) -> None:
        nodes.append(node)
        self._nodes = nodes
        self._node = node
        self._overwritten = False

    def __add__(self, other: Any) -> "_Placeholder":
        return _Placeholder(self._nodes, Node("add", [_node_of(self), _node_of(other)]))

    def __iadd__(self, other: Any) -> "_Placeholder":
        # Recorded as a plain addition, which is the same only if nothing else sees the old value.
        if self._node.kind == "input":
            raise _UntraceableError
        total = self + other
        self._overwritten = True
        return total

    def __bool__(self) -> bool:
        raise _UntraceableError


def _node_of(value: Any) -> Node:
    if not isinstance(value, _Placeholder) or value._overwritten:
        raise _UntraceableError
    return value._node


def trace(
    module: nn.Module, enter: Callable[[nn.Module], bool], assume_eval: bool = False, with_gradients: bool = False
) -> Graph | None:
    """Return the graph of what `module` does in eval mode, or None if it cannot be traced.

    The trace looks inside the descendants that `enter` accepts. `with_gradients` records what the module does in the
    mode that it is in, where a norm that still learns is opaque.
    """
    nodes: list[Node] = []

    def run(parent: nn.Module, x: Any) -> Any:
        stand_in = copy_of(parent)
        return type(stand_in).forward(stand_in, x)

    def call(child: nn.Module, x: Any) -> Any:
        source = _node_of(x)
        if gate.obstacle_inside(child, assume_eval=assume_eval or with_gradients) or (
            with_gradients and _must_be_called(child)
        ):
            return _Placeholder(nodes, Node("opaque", [source], child))
        if type(child) is nn.Identity:
            return x
        return run(child, x) if enter(child) else _Placeholder(nodes, _leaf(child, source))

    def copy_of(original: nn.Module) -> nn.Module:
        stand_in: Any = object.__new__(stock_class(original))
        hooks: dict[str, Any] = {name: {} for name in original.__dict__ if name.endswith("_hooks")}
        stand_in.__dict__.update(
            original.__dict__, **hooks, training=with_gradients and original.training, _compiled_call_impl=None
        )
        stand_in.__dict__["forward"] = partial(call, original)
        stand_in.__dict__["_modules"] = {
            name: None if child is None else copy_of(child) for name, child in original._modules.items()
        }
        return stand_in

    try:
        result = run(module, _Placeholder(nodes, Node("input", [])))
        if type(result) in (list, tuple):
            return Graph(nodes, [_node_of(item) for item in result], type(result))
        return Graph(nodes, [_node_of(result)], None)
    except Exception:  # a placeholder can make foreign code fail in any way
        return None


def _must_be_called(module: nn.Module) -> bool:
    is_live_norm = isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm) and (
        module.training or any(parameter.requires_grad for parameter in module.parameters())
    )
    return is_live_norm or gate.is_observed(module)


def _leaf(module: nn.Module, source: Node) -> Node:
    if folding.is_conv(module):
        return Node("conv", [source], branches=[(module, None)])
    if folding.is_foldable_norm(module):
        return Node("norm", [source], module)
    return Node("activation" if folding.activation_of(module) else "opaque", [source], module)
