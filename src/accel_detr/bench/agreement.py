"""Compares the outputs of two forms of one model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.difference import Difference
from accel_detr.common.query_selection import QuerySelection

#: Rounding to bf16 stays below a third of the first, and unrelated results give 1.4.
_HALF, INT8_TOLERANCE = 0.15, 0.4
_SCORES, _BOXES, _MASKS = (1e-3, _HALF), (1e-4, _HALF), (1e-2, _HALF)
#: Output -> what may differ from stock fp32. In fp32, the largest difference. In half precision, the typical difference
#: as a share of the output's own spread: no fixed number tells rounding from wrong results for every model.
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

_AS_SETS = (1e-3, 0.1)
_PER_QUERY = ("pred_boxes", "logits", "decoder_coord_logits", "decoder_class_logits", "class_queries_logits")


def run_alike(stock: Callable[[], Any], ours: Callable[[], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run both models with the same selection of queries, and return their outputs.

    "query scores" holds what each model would select by.
    """
    with QuerySelection() as our_selection:
        actual = dict(ours())
    with QuerySelection(our_selection.picks) as stock_selection:
        expected = dict(stock())
    if our_selection.scores:
        expected["query scores"], actual["query scores"] = (
            torch.cat(s.scores) for s in (stock_selection, our_selection)
        )
    return expected, actual


def compare_outputs(
    stock: Callable[[], Mapping[str, Any]], ours: Callable[[], Any], half: bool, int8: bool = False
) -> dict[str, Difference]:
    expected, actual = run_alike(stock, ours)
    compare = Difference.by_spread if half else Difference.between
    return {
        name: compare(expected[name], actual[name], INT8_TOLERANCE if int8 else allowed[half])
        for name, allowed in TOLERANCES.items()
        if name in expected
    }


def compare_as_sets(expected: Mapping[str, Any], actual: Mapping[str, Any], half: bool) -> Difference:
    """Return how far apart two sets of queries are, in any order.

    That is the distance within which three in four queries have a match on the other side, in both box and scores.
    Distances are shares of each output's spread. The last quarter may be queries that rounding selected differently.
    """
    names = [name for name in _PER_QUERY if name in expected] or [next(n for n in TOLERANCES if n in expected)]
    if half and type(expected).__name__.startswith(("LwDetrObject", "RfDetrObject")):
        # Their queries' content goes by rank, which rounding shuffles. So only the proposals can be compared.
        names = ["enc_outputs_coord_logits", "enc_outputs_class"]
    distances = []
    for name in names:
        wanted, got = (outputs[name].detach().double().cpu() for outputs in (expected, actual))
        wanted, got = (t[:, None] if t.ndim == 2 else t for t in (wanted, got))
        if wanted.shape != got.shape or not torch.equal(wanted.isfinite(), got.isfinite()) or got.isnan().any():
            return Difference(torch.inf, _AS_SETS[half])
        spread = wanted[wanted.isfinite()].std() * wanted.shape[-1] ** 0.5
        distances.append(torch.cdist(*(t.nan_to_num(0, 0, 0) for t in (wanted, got))) / spread)
    worst = torch.stack(distances).amax(0)  # [B,Q,Q]
    return Difference(max(worst.amin(side).quantile(0.75, -1).max().item() for side in (1, 2)), _AS_SETS[half])


def compare_replay(
    eager: Callable[..., Any], fast: Callable[..., Any], inputs: dict[str, Tensor], rounds_differently: bool
) -> Difference:
    """Compare a graph or a compiled model with the eager one, on other pixels than it was prepared with.

    The limit is at most half of what those pixels change, so a stale result fails for any model.
    """
    other = inputs | {"pixel_values": 1 - inputs["pixel_values"].flip(-1) / 2}
    for _ in range(2):
        fast(**inputs)
    expected = eager(**other)
    gap, stale = (compare_as_sets(expected, result, rounds_differently) for result in (fast(**other), eager(**inputs)))
    return Difference(gap.largest, min(gap.allowed, stale.largest / 2))


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn cuDNN's TF32 off inside this block.

    By default cuDNN rounds fp32 operands to TF32, and then two right models differ by more than the limits.
    """
    cudnn: Any = torch.backends.cudnn
    changes: list[tuple[Any, str, Any, Any]]
    try:
        changes = [(cudnn, "allow_tf32", cudnn.allow_tf32, False)]
    except RuntimeError:  # the program uses the settings of torch 2.9, which must not be mixed with this one
        changes = [(part, "fp32_precision", part.fp32_precision, "ieee") for part in (cudnn.conv, cudnn.rnn)]
    for settings, name, _, exact in changes:
        setattr(settings, name, exact)
    try:
        yield
    finally:
        for settings, name, before, _ in changes:
            setattr(settings, name, before)
