"""What inference makes once for each shape, and what it spares a caller that reads less."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from accel_detr.engine import requested_outputs, weight_cache
from tests.support.checks import assert_same_outputs
from tests.support.ops import RecordedOps
from tests.support.tiny import V5, cases, model_pair, padded_batch

REWRITTEN = cases("detr", "deformable-two-stage", "rt-detr", "d-fine", "deimv2-dinov3", "lw-detr", "rf-detr")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def unpadded(model, *size):
    return {"pixel_values": padded_batch(model, *size)["pixel_values"]}


@REWRITTEN
@pytest.mark.skipif(not V5, reason="4.55 has other layers")
def test_grids_are_made_once_and_editing_a_result_spoils_no_later_one(case):
    stock, optimized = model_pair(case, "reference")
    inputs = unpadded(stock)
    for tensor in tree_leaves(dict(optimized(**inputs, output_hidden_states=True))) + tree_leaves(
        dict(optimized(**inputs))
    ):
        if torch.is_tensor(tensor) and 0 not in tensor.stride():
            tensor.zero_()
    with RecordedOps() as ops:
        optimized(**inputs)
    assert not ops.count("cumsum") + ops.count("linspace") + ops.count("meshgrid")
    assert_same_outputs(stock, optimized, inputs)


@REWRITTEN
def test_constants_follow_sizes_weights_and_types(case):
    stock, optimized = model_pair(case, "reference")
    for size in ((96, 128), (128, 96), (96, 128)):
        assert_same_outputs(stock, optimized, unpadded(stock, *size))
    for parameter in (*stock.parameters(), *optimized.parameters()):
        parameter.mul_(1.05)
    assert_same_outputs(stock, optimized, unpadded(stock))
    assert optimized.double()(unpadded(stock)["pixel_values"].double()).pred_boxes.dtype == torch.float64


@cases("deformable", "rt-detr", "rf-detr")
def test_constants_from_inference_mode_do_not_reach_training(case):
    _, optimized = model_pair(case)
    inputs = unpadded(optimized)
    with torch.inference_mode():
        optimized(**inputs)
    with torch.enable_grad():
        optimized(**inputs).logits.sum().backward()
    assert any(parameter.grad is not None for parameter in optimized.parameters())


def test_the_least_recently_used_constants_make_room(monkeypatch):
    monkeypatch.setattr(weight_cache, "_BYTES_BY_SHAPE", 2 << 20)
    recent = weight_cache.RecentTensors()
    for key in "abc":
        recent.put(key, torch.zeros(200_000))
        recent.get("a")
    assert [recent.get(key) is not None for key in "abc"] == [True, False, True]


@REWRITTEN
def test_asking_for_less_gives_the_same_boxes(case):
    _, optimized = model_pair(case)
    inputs = padded_batch(optimized)
    whole = optimized(**inputs)
    with requested_outputs.only(("logits", "pred_boxes")):
        part = optimized(**inputs)
    assert_close(part, {"logits": whole.logits, "pred_boxes": whole.pred_boxes}, rtol=1e-4, atol=1e-5)


@REWRITTEN
@pytest.mark.usefixtures("half_hardware")
def test_in_half_precision_the_shortcuts_return_what_the_layers_would(case):
    _, optimized = model_pair(case, "reference", precision="bf16")
    inputs = padded_batch(optimized)
    short = optimized(**inputs)
    with torch.enable_grad():
        whole = optimized(**inputs)
    kinds = [{k: (t.shape, t.dtype) for k, t in outputs.items() if torch.is_tensor(t)} for outputs in (short, whole)]
    assert kinds[0] == kinds[1]
