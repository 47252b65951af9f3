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
    y = norm(x)
    protect_batch_norm(y)
    return y


def protect_batch_norm(output: Any) -> None:
    """Give the gradient of a batch norm's output the layout of that output, for a batch of one on the CPU.

    There, torch's batch norm misreads a gradient of any other layout, such as RT-DETR's decoder sends it.
    """
    if not (isinstance(output, Tensor) and output.requires_grad and output.is_cpu):
        return
    if output.ndim == 4 and output.shape[0] == 1:
        layout = torch.contiguous_format if output.is_contiguous() else torch.channels_last
        output.register_hook(lambda gradient: None if gradient is None else gradient.clone(memory_format=layout))
