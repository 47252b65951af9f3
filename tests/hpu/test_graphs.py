"""The bridge's graphs beside ours: wrappers of the user's, other threads, and hooked parameters."""

import copy
import gc
import sys
import threading

import pytest
import torch

import accel_detr
from accel_detr.hpu.graph import HpuGraph
from tests.support.graph_contract import assert_alike, batch, replays
from tests.support.photos import photo
from tests.support.tiny import cases, stock_model

LOSES_FUSION = "fusion is off: a graph of your own.*graphs=True"


@pytest.fixture
def bridge(standin):
    gc.collect()  # destroying an earlier test's graph would end this one's capture
    with torch.no_grad():
        yield standin()


def pair(case="detr", **options):
    return stock_model(case, shallow=True), accel_detr.optimize(stock_model(case, shallow=True), **options)


def assert_right(model, stock, seed=0):
    torch.testing.assert_close(
        model(**batch(stock, seed)).logits, stock(**batch(stock, seed)).logits, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("inside_peft", [False, True])
def test_optimize_replaces_a_wrapper_by_graphs_of_its_own(bridge, inside_peft):
    model = stock_model(shallow=True)
    if inside_peft:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"])).eval()
    unwrapped = accel_detr.optimize(copy.deepcopy(model), precision="bf16")
    bridge.hpu.wrap_in_hpu_graph(model)
    with pytest.warns(accel_detr.Notice, match="wrapper is gone, and graphs=True takes its place"):
        accel_detr.optimize(model, precision="bf16")
    for seed in range(3):
        assert_alike(model(**batch(model, seed)), unwrapped(**batch(model, seed)))
    assert replays(model) == 2
    model.clear_cache()  # their script may still call it


@cases("detr", "deformable", "rt-detr")
@pytest.mark.parametrize("graphs", [False, True])
def test_a_wrapper_around_an_optimized_model_sees_new_weights(bridge, case, graphs):
    stock, model = pair(case, graphs=graphs)
    for _ in range(2):
        assert_right(model, stock)
    bridge.hpu.wrap_in_hpu_graph(model)
    with pytest.warns(accel_detr.Notice, match=LOSES_FUSION) as notices:
        assert_right(model, stock)
    assert len(notices) == 1
    for each in (stock, model):
        each.load_state_dict(stock_model(case, seed=1, shallow=True).state_dict())
    assert_right(model, stock, seed=1)
    assert "a graph of your own" in str(accel_detr.explain(model))


@pytest.mark.parametrize("wrapped", ["a part", "a function"])
def test_wrappers_that_the_model_cannot_see(bridge, wrapped):
    stock, model = pair("detr-native")
    assert_right(model, stock)
    if wrapped == "a part":
        bridge.hpu.wrap_in_hpu_graph(next(part for name, part in model.named_modules() if name.endswith("stages.1")))
    call = bridge.hpu.wrap_in_hpu_graph_func(model) if wrapped == "a function" else model
    with pytest.warns(accel_detr.Notice, match=LOSES_FUSION):
        assert_right(call, stock)
    for parameter in (*stock.parameters(), *model.parameters()):
        parameter.mul_(1.1)
    assert_right(call, stock, seed=1)


def test_a_wrapped_layer_does_not_overwrite_a_constant(bridge):
    stock, model = pair("rt-detr")
    bridge.hpu.wrap_in_hpu_graph(next(m for m in model.modules() if type(m).__name__ == "RTDetrEncoderLayer"))
    with pytest.warns(accel_detr.Notice, match=LOSES_FUSION):
        model(**batch(stock, 0, 96, 128))
    for size in ((128, 96), (96, 128)):
        torch.testing.assert_close(*(m(**batch(stock, 0, *size)).logits for m in (model, stock)), rtol=0, atol=1e-3)


def test_restore_takes_off_a_wrapper_around_our_forward(bridge):
    stock, model = pair()
    bridge.hpu.wrap_in_hpu_graph(model.model)
    with pytest.warns(accel_detr.Notice, match="restore took off"):
        assert_right(accel_detr.restore(model), stock)


def test_an_upload_inside_a_wrapper_is_refused(bridge):
    model = bridge.hpu.wrap_in_hpu_graph(pair()[1])
    with pytest.raises(ValueError, match=r"An input is on meta.*graphs=True"):
        model(torch.ones(1, 3, 64, 64, device="meta"))


def during_the_capture(bridge, monkeypatch, work):
    """Starts `work` in a thread when a capture begins, and gives it time to do harm. Returns the thread."""
    begin, thread = bridge._hpu_C.capture_begin, threading.Thread(target=torch.no_grad()(work))

    def capture_begin(*arguments):
        begin(*arguments)
        if thread.ident is None:
            thread.start()
            thread.join(0.5)

    monkeypatch.setattr(bridge._hpu_C, "capture_begin", capture_begin)
    return thread


@pytest.mark.parametrize("other_work", ["a forward", "a detector", "an optimizer step", "dropping a graph"])
def test_another_thread_stays_out_of_a_capture(bridge, monkeypatch, checkpoint, other_work):
    (stock, model), other, done = pair(graphs=True), pair(graphs=other_work == "dropping a graph")[1], []
    for _ in range(2):
        other(**batch(other))
        model.train().eval()(**batch(model))
    detector = accel_detr.Detector.from_pretrained(checkpoint)
    model._runtime.backend.mark_step(training=True)
    work = {
        "a forward": lambda: other(**batch(other)),
        "a detector": lambda: detector(photo(96, 64)),
        "an optimizer step": torch.optim.SGD(other.parameters()).step,
        "dropping a graph": other.train,
    }[other_work]
    thread = during_the_capture(bridge, monkeypatch, lambda: done.append(work()))
    for seed in range(3):
        assert_right(model, stock, seed)
    thread.join()
    assert (len(done), replays(model)) == (1, 3)


def test_a_graph_that_dies_during_a_capture_is_destroyed_after_it(bridge, monkeypatch):
    x, destroyed, destroy = torch.ones(2), [], bridge._hpu_C.destroy
    doomed = [HpuGraph(lambda inputs: [inputs[0] + 1], [x])]
    monkeypatch.setattr(bridge._hpu_C, "destroy", lambda graph: destroyed.append(1) or destroy(graph))

    def function(inputs):
        if bridge._hpu_C.capturing:
            doomed.clear()
        return [inputs[0] * 3]

    graph = HpuGraph(function, [x])
    assert destroyed
    assert graph([2 * x])[0].tolist() == [6, 6]


def test_a_replay_reads_the_weights_past_their_hooks(bridge):
    model, hooks = accel_detr.optimize(stock_model().to("cpu"), graphs=True), []
    inputs = batch(model)
    for _ in range(2):
        model(**inputs)

    def count(frame, event, argument):
        hooks.extend([1] * (event == "call" and frame.f_code.co_filename.endswith("weight_sharing.py")))

    sys.setprofile(count)
    try:
        model(**inputs)
    finally:
        sys.setprofile(None)
    assert replays(model) == 2
    assert 0 < len(hooks) < 20 < len(list(model.parameters()))
    model.class_labels_classifier.weight.mul_(2)
    model(**inputs)
    assert not replays(model)
