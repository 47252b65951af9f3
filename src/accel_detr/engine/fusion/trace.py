"""Records a one-tensor forward as a list of module calls, additions, concatenations, splits and paddings.

The forward runs on a placeholder, over throw-away copies of the module tree. Anything else that it does to the
placeholder raises, so a trace is either complete or refused. torch.fx is not used because it patches `nn.Module` for
the whole process while it traces, which breaks models that other threads are running.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from accel_detr.engine import gate
from accel_detr.engine.fusion import folding
from accel_detr.engine.overrides import stock_class
from accel_detr.reference.convolution import Activation

Kind = Literal["input", "conv", "norm", "activation", "affine", "add", "cat", "slice", "pad", "pool", "map", "opaque"]


class Target(NamedTuple):
    """The channels of a concatenation's map that a step may write its result to."""

    map: "Node"
    start: int
    stop: int


@dataclass(eq=False)
class Node:
    """One step, and the value that it makes."""

    kind: Kind
    #: A convolution has its input and, once fused, its residual.
    inputs: list["Node"]
    module: Any = None
    #: For a convolution: each (convolution, norm or None) that is summed, and the steps that it has absorbed.
    branches: list[tuple[Any, Any]] = field(default_factory=list)
    activation: Activation | None = None
    affine: Any = None
    adds_last: bool = False
    #: A scale and shift of the input, which is folded into the weights.
    input_affine: Any = None
    #: The zeros below and on the right that a "pad" adds, or that a convolution or pooling has absorbed.
    extra_padding: tuple[int, int] = (0, 0)
    #: The channels that a "slice" takes, or that a "map" has.
    span: tuple[int, int] = (0, 0)
    target: Target | None = None
    #: For a "map": the convolution whose output tells its size, and the concatenation that it is for.
    first_writer: "Node | None" = None
    joined_by: "Node | None" = None


@dataclass
class Graph:
    nodes: list[Node]  # in running order; the first is the input
    outputs: list[Node]
    container: type | None  # list or tuple, if the forward returns several tensors
    #: The channels that the forward has checked its input for, if it does.
    input_channels: int | None = None
    is_for_inference: bool = True

    def readers(self, value: Node) -> list[Node]:
        return [node for node in self.nodes for source in node.inputs if source is value]

    def of_kind(self, kind: Kind) -> list[Node]:
        return [node for node in self.nodes if node.kind == kind]

    def remove_unread(self, kind: Kind) -> None:
        for node in self.of_kind(kind):
            if node not in self.outputs and not self.readers(node):
                self.nodes.remove(node)


def channels_of(value: Node) -> int | None:
    """Return how many channels a value has, or None if the trace does not show that."""
    if value.kind == "conv":
        return value.branches[0][0].out_channels
    if value.kind == "slice":
        return value.span[1] - value.span[0]
    if value.kind in ("input", "opaque"):
        return None
    counts = [channels_of(source) for source in value.inputs[: None if value.kind == "cat" else 1]]
    return None if None in counts else sum(filter(None, counts))


class _UntraceableError(Exception):
    pass


@dataclass
class _Tape:
    """What the placeholders of one trace share."""

    #: Only then are concatenations, splits and paddings recorded. A plan with gradients gains nothing from them.
    is_for_inference: bool
    nodes: list[Node] = field(default_factory=list)
    input_channels: int | None = None


class _InputChannels:
    """The input's number of channels. A forward may compare it with what it expects, and a plan then checks that."""

    def __init__(self, tape: _Tape) -> None:
        self._tape = tape

    def __ne__(self, expected: Any) -> bool:
        """Answer `if x.shape[1] != expected: raise`, and note the number for the plan."""
        if not isinstance(expected, int) or self._tape.input_channels not in (None, expected):
            raise _UntraceableError
        self._tape.input_channels = expected
        return False

    def __eq__(self, expected: Any) -> bool:
        raise _UntraceableError

    def __bool__(self) -> bool:
        raise _UntraceableError


class _InputShape:
    def __init__(self, tape: _Tape) -> None:
        self._tape = tape

    def __getitem__(self, axis: Any) -> _InputChannels:
        if axis != 1:
            raise _UntraceableError
        return _InputChannels(self._tape)


class _Placeholder:
    def __init__(self, tape: _Tape, node: Node) -> None:
        if node.kind in ("cat", "slice", "pad") and not tape.is_for_inference:
            raise _UntraceableError
        tape.nodes.append(node)
        self._tape = tape
        self._node = node
        self._overwritten = False

    def __add__(self, other: Any) -> "_Placeholder":
        return _Placeholder(self._tape, Node("add", [_node_of(self), _node_of(other)]))

    def __iadd__(self, other: Any) -> "_Placeholder":
        # Recorded as a plain addition, which is the same only if nothing else sees the old value.
        has_slices = any(node.kind == "slice" and node.inputs[0] is self._node for node in self._tape.nodes)
        if self._node.kind in ("input", "slice") or has_slices:
            raise _UntraceableError
        total = self + other
        self._overwritten = True
        return total

    def __bool__(self) -> bool:
        raise _UntraceableError

    @property
    def shape(self) -> _InputShape:
        if self._node.kind != "input" or not self._tape.is_for_inference:
            raise _UntraceableError
        return _InputShape(self._tape)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple["_Placeholder", ...]:
        channels = channels_of(_node_of(self))
        if channels is None or dim != 1:
            raise _UntraceableError
        counts = [sizes] * (channels // sizes) if isinstance(sizes, int) else list(sizes)
        if sum(counts) != channels:
            raise _UntraceableError
        spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return tuple(_Placeholder(self._tape, Node("slice", [self._node], span=span)) for span in spans)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Placeholder", ...]:
        return self.split([(channels_of(self._node) or 0) // chunks] * chunks, dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Placeholder":
        if func in (torch.cat, torch.concat):
            return _concatenated(*args, **(kwargs or {}))
        if func is F.pad:
            return _padded(*args, **(kwargs or {}))
        raise _UntraceableError


def _concatenated(tensors: Sequence[Any], dim: int = 0) -> _Placeholder:
    if dim != 1:
        raise _UntraceableError
    return _Placeholder(tensors[0]._tape, Node("cat", list(map(_node_of, tensors))))


def _padded(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> _Placeholder:
    left, right, above, below = pad
    if mode != "constant" or value or left or above or min(pad) < 0:
        raise _UntraceableError
    return _Placeholder(input._tape, Node("pad", [_node_of(input)], extra_padding=(below, right)))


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
    tape = _Tape(is_for_inference=not with_gradients)

    def run(parent: nn.Module, x: Any) -> Any:
        stand_in = copy_of(parent)
        return type(stand_in).forward(stand_in, x)

    def call(child: nn.Module, x: Any) -> Any:
        source = _node_of(x)
        if gate.obstacle_inside(child, assume_eval=assume_eval or with_gradients) or (
            with_gradients and _must_be_called(child)
        ):
            return _Placeholder(tape, Node("opaque", [source], child))
        if type(child) is nn.Identity:
            return x
        return run(child, x) if enter(child) else _Placeholder(tape, _leaf(child, source, tape.is_for_inference))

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
        result = run(module, _Placeholder(tape, Node("input", [])))
        if type(result) in (list, tuple):
            return Graph(
                tape.nodes, [_node_of(item) for item in result], type(result), tape.input_channels, not with_gradients
            )
        return Graph(tape.nodes, [_node_of(result)], None, tape.input_channels, not with_gradients)
    except Exception:  # a placeholder can make foreign code fail in any way
        return None


def _must_be_called(module: nn.Module) -> bool:
    is_live_norm = isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm) and (
        module.training or any(parameter.requires_grad for parameter in module.parameters())
    )
    return is_live_norm or gate.is_observed(module)


def _leaf(module: nn.Module, source: Node, is_inference: bool) -> Node:
    if folding.is_conv(module):
        return Node("conv", [source], branches=[(module, None)])
    if folding.is_foldable_norm(module):
        return Node("norm", [source], module)
    if is_inference and folding.is_affine(module):
        return Node("affine", [source], module)
    if is_inference and folding.window_of_pool(module):
        return Node("pool", [source], module)
    return Node("activation" if folding.activation_of(module) else "opaque", [source], module)
