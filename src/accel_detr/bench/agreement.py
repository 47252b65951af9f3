"""Compares the outputs of two forms of one model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accel_detr.bench.result import Difference

_SCORES, _BOXES, _MASKS = (1e-3, 2.0), (1e-4, 0.2), (1e-2, 10.0)
#: Output -> the largest difference from stock fp32 that is allowed, in fp32 and in half precision.
TOLERANCES = {
    "query scores": _SCORES,
    "logits": _SCORES,
    "decoder_class_logits": _SCORES,
    "class_queries_logits": _SCORES,
    "last_hidden_state": _SCORES,
    "pred_boxes": _BOXES,
    "decoder_coord_logits": _BOXES,
    "pred_masks": _MASKS,
    "masks_queries_logits": _MASKS,
}


class QuerySelection(TorchFunctionMode):
    """Records a model's `torch.topk` calls, or with `like` makes them pick what another model picked.

    Two-stage models rank queries by scores that may differ by less than rounding, so equal models can pick differently.
    """

    def __init__(self, like: "QuerySelection | None" = None) -> None:
        super().__init__()
        self._like = like
        self.scores: list[Tensor] = []
        self.picks: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.topk:
            if self._like is not None:
                pick = self._like.picks[len(self.picks)]
                result = torch.return_types.topk((args[0].gather(1, pick), pick))
            self.scores.append(args[0])
            self.picks.append(result[1])
        return result


def run_alike(stock: Callable[[], Any], ours: Callable[[], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both models' outputs for one selection of queries, and under "query scores" what each would select by."""
    with QuerySelection() as our_selection:
        actual = dict(ours())
    with QuerySelection(like=our_selection) as stock_selection:
        expected = dict(stock())
    if our_selection.scores:
        expected["query scores"], actual["query scores"] = (
            torch.cat(s.scores) for s in (stock_selection, our_selection)
        )
    return expected, actual


def compare_outputs(
    stock: Callable[[], Mapping[str, Any]], ours: Callable[[], Any], half: bool
) -> dict[str, Difference]:
    expected, actual = run_alike(stock, ours)
    return {
        name: Difference.between(expected[name], actual[name], allowed[half])
        for name, allowed in TOLERANCES.items()
        if name in expected
    }


def compare_as_sets(expected: Mapping[str, Any], actual: Mapping[str, Any], half: bool) -> Difference:
    """The median distance from a query's main output to the nearest one of the other side, in any order of queries."""
    name = next(name for name in ("pred_boxes", "decoder_coord_logits", *TOLERANCES) if name in expected)
    wanted, got = (outputs[name].float().cpu() for outputs in (expected, actual))
    nearest = torch.cdist(wanted, got, p=torch.inf).amin(-1) if got.isfinite().all() else torch.tensor(torch.inf)
    return Difference(nearest.median().item(), TOLERANCES[name][half])


@contextmanager
def exact_float32() -> Iterator[None]:
    """By default cuDNN rounds fp32 operands to TF32, and then two right models differ by more than the limits."""
    settings = getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)  # torch 2.9 has a new name for it
    name, exact = ("allow_tf32", False) if settings is torch.backends.cudnn else ("fp32_precision", "ieee")
    before = getattr(settings, name)
    setattr(settings, name, exact)
    try:
        yield
    finally:
        setattr(settings, name, before)
