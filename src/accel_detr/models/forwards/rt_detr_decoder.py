"""The decoders of the RT-DETR line in inference. Each layer samples within the boxes of the one before."""

import sys
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import widen, without_autocast
from accel_detr.engine import requested_outputs
from accel_detr.engine.layer_runner import LayerRunner
from accel_detr.models.forwards.common import moved_in_logits
from accel_detr.models.layers import blocks
from accel_detr.reference.deformable import Shapes


def _stacked(layers: list[Tensor], dim: int = 1) -> Tensor:
    return layers[0].unsqueeze(dim) if len(layers) == 1 else torch.stack(layers, dim)


def by_steps(
    runner: LayerRunner, decoder: Any, x: Tensor, memory: Tensor, shapes: Shapes, boxes: Tensor
) -> dict[str, Any]:
    """Run RT-DETR's decoder, in which each layer moves the boxes by a step in logits."""
    returned, states, all_boxes = runner.normed_type(x), [], []
    for layer, box_head in zip(decoder.layers, decoder.bbox_embed, strict=False):
        positions = blocks.head(runner, decoder.query_pos_head, boxes)
        sample = blocks.sampling(runner, memory, None, boxes[:, :, None], shapes)
        x = blocks.decoder_layer(runner, layer, x, positions, sample, returned)
        boxes = moved_in_logits(runner.backend, boxes, blocks.head(runner, box_head, x))
        states.append(x)
        all_boxes.append(boxes)
    first = 0 if requested_outputs.includes("intermediate_logits") else len(states) - 1
    logits = [blocks.head(runner, decoder.class_embed[index], states[index]) for index in range(first, len(states))]
    return {
        "last_hidden_state": x,
        "intermediate_hidden_states": _stacked(states[first:]),
        "intermediate_logits": _stacked(logits),
        "intermediate_reference_points": _stacked(all_boxes[first:]),
    }


def by_distributions(
    runner: LayerRunner, decoder: Any, x: Tensor, memory: Tensor, shapes: Shapes, boxes: Tensor, limit: float
) -> dict[str, Any]:
    """Run the decoder of D-FINE or DEIMv2.

    It predicts a first box once, and then refines a distribution of each side's distance from it.
    """
    returned, outputs = runner.normed_type(x, decoder.layers[0].final_layer_norm), {}
    states: list[Tensor] = []
    for index, layer in enumerate(decoder.layers):
        positions = blocks.head(runner, decoder.query_pos_head, boxes).clamp(-10, 10)
        sample = blocks.sampling(runner, memory, None, boxes[:, :, None], shapes)
        x = blocks.decoder_layer(runner, layer, x, positions, sample, returned, limit)
        if index == 0:
            first_boxes = moved_in_logits(runner.backend, boxes, blocks.head(runner, decoder.pre_bbox_head, x))
            sizes, corners = first_boxes[..., 2:].repeat(1, 1, 2), blocks.head(runner, decoder.bbox_embed[0], x)
        else:
            corners = blocks.head(runner, decoder.bbox_embed[index], x + states[-1]) + corners
        with without_autocast(x.device):
            odds = runner.backend.function("softmax", widen(corners).unflatten(-1, (4, -1)))
            moves = runner.backend.linear(
                odds.flatten(-2), runner.derived("bins", lambda: _moves_of_bins(decoder)), None
            )
            boxes = torch.addcmul(first_boxes, moves, sizes)
        states.append(x)
        if index == decoder.eval_idx:
            scores = blocks.head(runner, decoder.class_embed[index], x)
            # Stock also keeps the first layer's plain scores and first boxes.
            logits, all_boxes = ([scores], [first_boxes]) if index == 0 else ([], [])
            outputs = {
                "intermediate_logits": _stacked([*logits, scores + _quality(runner, decoder.lqe_layers[index], odds)]),
                "intermediate_reference_points": _stacked([*all_boxes, boxes]),
                "intermediate_predicted_corners": corners[:, None],
                "initial_reference_points": first_boxes[:, None],
            }
    is_wanted = requested_outputs.includes("intermediate_hidden_states")
    return outputs | {"last_hidden_state": x, "intermediate_hidden_states": _stacked(states, 0) if is_wanted else None}


def _quality(runner: LayerRunner, estimator: Any, odds: Tensor) -> Tensor:
    """Return what D-FINE adds to a query's scores, from how sharp the distributions [B,Q,4,bins] of its sides are."""
    count = estimator.top_prob_values
    with without_autocast(odds.device):
        largest = odds.topk(count, -1).values
        mean = runner.backend.linear(
            largest, runner.derived(count, lambda: largest.new_full((1, count), 1 / count)), None
        )
    return blocks.head(runner, estimator.reg_conf, torch.cat([largest, mean], -1).flatten(-2))


def _moves_of_bins(decoder: Any) -> Tensor:
    """Return how each bin of the left, top, right and bottom side changes a box [4,4*bins], in units of its size."""
    scale = widen(decoder.reg_scale.detach())
    weighting = sys.modules[decoder.__module__].weighting_function
    outwards = weighting(decoder.max_num_bins, widen(decoder.up.detach()), scale) / scale.abs()
    none, half = torch.zeros_like(outwards), outwards / 2
    sides = [
        (-half, none, outwards, none),
        (none, -half, none, outwards),
        (half, none, outwards, none),
        (none, half, none, outwards),
    ]
    return torch.cat([torch.stack(side) for side in sides], 1)
