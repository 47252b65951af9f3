"""The steps of a plan that runs with gradients. Weights are read at each call, so nothing can go stale."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.backend import Backend
from accel_detr.engine.fusion import folding
from accel_detr.engine.fusion.trace import Node
from accel_detr.reference.convolution import ACTIVATIONS, FoldedConv


def bind(node: Node, backend: Backend) -> Callable[..., Any]:
    if node.kind == "conv":
        return partial(_convolve, node, backend)
    if node.kind == "add":
        return operator.add
    return partial(_normalise, node.module) if isinstance(node.module, nn.BatchNorm2d) else node.module


def _convolve(node: Node, backend: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """Run a convolution node with gradients. Only a ReLU is fused: its derivative can be told from its result."""
    for index, (conv, norm) in enumerate(node.branches, 1):
        is_rectified = node.activation == "relu" and index == len(node.branches)
        gain, bias = folding.scale_and_shift(conv, norm)
        plain = FoldedConv(conv.weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        residual = backend.learning_conv(replace(plain, activation="relu" if is_rectified else None), gain, x, residual)
    assert residual is not None
    return residual if node.activation in (None, "relu") else ACTIVATIONS[node.activation](residual)


def _normalise(norm: nn.Module, x: Tensor) -> Tensor:
    """Run a batch norm.

    For a batch of one, copy the gradient into the output's layout. At that size, torch's CPU batch norm misreads a
    gradient whose layout is not its input's.
    """
    y = norm(x)
    if y.requires_grad and len(y) == 1:
        layout = torch.contiguous_format if y.is_contiguous() else torch.channels_last
        y.register_hook(lambda gradient: None if gradient is None else gradient.clone(memory_format=layout))
    return y
