import json

import pytest

from accel_detr.bench.timing import time_side_by_side
from accel_detr.cli.main import main
from accel_detr.cpu import CpuBackend
from accel_detr.engine.fusion.region import Region
from tests.support.dense import needs_dense_kernels
from tests.support.tiny import stock_model


@pytest.fixture
def bench(tmp_path):
    stock_model("detr-native").save_pretrained(tmp_path)
    return ["bench", "--model", str(tmp_path), "--backend", "cpu", "--size", "64x96", "--runs", "2"]


def test_table(bench, capsys):
    assert main([*bench, "--batch-size", "2"]) == 0
    table = capsys.readouterr().out
    assert "DetrForObjectDetection, batch 2, 64x96" in table
    assert "Outputs agree" in table
    assert "fused convolutions: 23" in table


def test_json(bench, capsys):
    assert main([*bench, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["speedup"] == row["stock"]["median_ms"] / row["optimized"]["median_ms"]
    assert row["agrees"] is True
    assert row["differences"]["pred_boxes"]["allowed"] == 1e-4


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_wrong_outputs_fail(bench, capsys, monkeypatch, factor):
    attention = CpuBackend.attention
    monkeypatch.setattr(CpuBackend, "attention", lambda *args: attention(*args) * factor)
    assert main(bench) == 1
    assert "Outputs DIFFER" in capsys.readouterr().out


def test_a_fast_path_that_did_not_run_fails(bench, capsys, monkeypatch):
    monkeypatch.setattr(Region, "_plan_for", lambda *_: None)
    assert main(bench) == 1
    assert "Only 0 of 23 convolutions" in capsys.readouterr().err


def test_a_two_stage_model_reports_its_kernel_and_query_scores(tmp_path, capsys):
    stock_model("rt-detr").save_pretrained(tmp_path)
    assert main(["bench", "--model", str(tmp_path), "--backend", "cpu", "--size", "96", "--runs", "1"]) == 0
    table = capsys.readouterr().out
    assert "native kernel calls: 2" in table
    assert "Outputs agree: query scores" in table
    assert main(["bench", "--model", str(tmp_path), "--size", "72"]) == 1
    assert "stock model fails at 72x72" in capsys.readouterr().err


def test_the_operator_alone(capsys, monkeypatch):
    arguments = ["bench", "--operator", "--backend", "cpu", "--size", "70x90", "--runs", "1", "--json"]
    assert main(arguments) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [len(row["differences"]) for row in rows] == [1, 4, 1, 4]
    monkeypatch.setattr("accel_detr.cpu.backend._has_kernel", lambda: False)
    assert main(arguments) == 1
    assert "kernel did not run" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["detr", "deformable_detr"])
def test_the_loss_alone(capsys, family):
    assert main(["bench", "--loss", "--family", family, "--batch-size", "2", "--boxes", "9", "--runs", "1"]) == 0
    table = capsys.readouterr().out
    assert "6 layers, batch 2, 9 boxes each" in table
    assert "solver calls: 1" in table
    assert main(["bench", "--loss", "--family", "omdet-turbo"]) == 1
    assert "keeps transformers' loss" in capsys.readouterr().err


def test_an_unknown_family_lists_the_known_ones(capsys):
    assert main(["bench", "--family", "yolo"]) == 1
    assert "detr, table_transformer" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["--size", "0x5"], ["--size", "big"], ["--runs", "0"], ["--batch-size", "-1"]])
def test_bad_arguments_are_named(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert repr(arguments[1]) in capsys.readouterr().err


def test_peers_take_turns_and_warm_up_is_left_out(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr("accel_detr.bench.timing.time.perf_counter", lambda: clock[0])

    def peer(name, seconds):
        def call():
            order.append(name)
            clock[0] += seconds.pop(0)

        return call

    timings = time_side_by_side({"a": peer("a", [9, 8, 1, 2, 6]), "b": peer("b", [1] * 5)}, runs=3)
    assert order == ["a", "b"] * 5
    assert (timings["a"].first_ms, timings["a"].median_ms, timings["a"].slowest_ms) == (9000, 2000, 6000)


def test_a_training_step_with_its_memory(cli, tmp_path):
    stock_model("deformable", shallow=True).save_pretrained(tmp_path)
    code, output, _ = cli("bench", "--train", "--model", tmp_path, "--size", "96x128", "--runs", 1)
    assert code == 0
    assert all(
        text in output for text in ("training step", "Outputs agree: loss", "native kernel calls: 4", "Peak memory")
    )


@needs_dense_kernels
def test_int8_shows_that_its_kernels_ran(bench, cli):
    code, output, _ = cli(*bench, "--precision", "int8")
    assert code == 0
    assert "of them in int8: " in output
    assert "not for --train" in cli(*bench, "--precision", "int8", "--train")[2]
