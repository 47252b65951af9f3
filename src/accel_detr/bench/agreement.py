"""Compares the outputs of two forms of one model."""

from collections.abc import Callable, Mapping
from typing import Any

from accel_detr.bench.result import Difference

#: Output -> the largest difference from stock fp32 that is allowed, in fp32 and in half precision.
TOLERANCES = {
    "logits": (1e-3, 2.0),
    "pred_boxes": (1e-4, 0.2),
    "pred_masks": (1e-2, 10.0),
    "last_hidden_state": (1e-3, 2.0),
}


def compare_outputs(
    stock: Callable[[], Mapping[str, Any]], ours: Callable[[], Any], half: bool
) -> dict[str, Difference]:
    expected, actual = stock(), ours()
    return {
        name: Difference.between(expected[name], actual[name], allowed[half])
        for name, allowed in TOLERANCES.items()
        if name in expected
    }
