import json

import numpy as np
import pytest
import torch

import accel_detr
from benchmarks import chart, dense_kernels, peers
from benchmarks import threads as thread_benchmark
from tests.support import tiny
from tests.support.dense import needs_dense_kernels


def test_outputs_are_compared_in_any_order_of_queries():
    logits, boxes = np.random.default_rng(0).random((2, 1, 9, 4), np.float32)
    assert peers._gaps([logits, boxes], [logits[:, ::-1].copy(), boxes[:, ::-1].copy()]) == (0, 0)
    moved = boxes.copy()
    moved[0, 3, 1] += 0.01
    assert peers._gaps([logits, boxes], [logits, moved]) == (0, pytest.approx(0.01, rel=1e-4))
    assert peers._gaps([logits, boxes], [logits * np.nan, boxes])[0] == np.inf


@torch.no_grad()
def test_flops_are_counted_where_queries_are_views_of_a_parameter(monkeypatch):
    monkeypatch.setitem(peers._state, "run", tiny.stock_model("deformable"))
    assert peers._count_flops((2, 3, 64, 64)) == pytest.approx(2 * peers._count_flops((1, 3, 64, 64)), rel=0.01)


def test_a_peer_with_wrong_results_is_not_the_one_to_beat():
    def peer(milliseconds, agrees=True):
        rest = dict.fromkeys(["first_result_s", "peak_mb", "logits_gap", "boxes_gap"], 1.0)
        return {"median_ms": milliseconds, "times_ms": [milliseconds], "agrees": agrees, **rest}

    timed = {"stock": peer(400), "right": peer(300), "wrong": peer(50, agrees=False), "accel_detr": peer(200)}
    result = {"work": "", "hardware": "", "flops": 1e9, "fma_limit": 1e10, "peers": timed, "failures": {}}
    report = peers.describe(result)
    assert report.endswith("Against the fastest peer, right: 1.50x")
    assert report.count("WRONG") == 1
    assert [bar.get_width() for bar in chart.draw([result]).axes[0].patches] == [400, 300, 200]


@needs_dense_kernels
def test_the_comparison_with_and_without_the_dense_kernels(monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", "1")  # so that it is put back
    monkeypatch.setattr(dense_kernels, "family_config", lambda _: tiny.stock_model("detr-native").config)
    dense_kernels.main(["detr", "--size", "64", "96", "--runs", "1"])
    assert "DETR              64x96" in capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.pretrained
@needs_dense_kernels
def test_the_exporters_run_and_agree(tmp_path):
    pytest.importorskip("nncf")
    options = ["--size", "256", "256", "--runs", "1", "--without", "torch.compile", "--json", str(tmp_path / "r.json")]
    assert peers.main(["facebook/detr-resnet-50", *options]) == 0
    results = json.loads((tmp_path / "r.json").read_text())["peers"]
    assert [peer["agrees"] for peer in results.values() if peer["precision"] == "fp32"] == [True] * 5
    assert [name for name in results if "int8" in name] == ["OpenVINO int8", "accel_detr int8"]


@needs_dense_kernels
def test_the_share_of_a_replay_that_runs_on_one_thread(threads):
    threads(2)
    model = accel_detr.optimize(tiny.stock_model("d-fine"), "cpu", graphs=True)
    inputs = tiny.padded_batch(model)
    with torch.no_grad():
        model(**inputs)
        milliseconds, serial_share, kernels = thread_benchmark.timed_replay(model, inputs)
    assert 0 < serial_share < 1
    assert 0 < kernels["convolve"] < milliseconds
