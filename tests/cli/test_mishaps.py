"""One bad thing costs one row, and what ends a command says so in one line."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from accel_detr.cli.main import main
from tests.support.commands import ACCEL_DETR, without_privileges
from tests.support.photos import photo, records, save_checkpoint, save_photos
from tests.support.shapes import save_model, write_dataset


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_photos(tmp_path / "photos", 2)


def test_each_bad_thing_in_a_folder_costs_one_row_at_most(cli, checkpoint):
    tiff = io.BytesIO()
    photo(24, 16).save(tiff, "TIFF")
    Path("photos/odd.tif").write_bytes(tiff.getvalue()[:72] + b"\x0a" + tiff.getvalue()[73:])  # gives a TypeError
    Image.new("1", (1_000_001, 1)).save("photos/sliver.png")
    os.mkfifo("photos/pipe.jpg")
    os.symlink("loop.png", "photos/loop.png")
    os.mkdir("photos/lost+found", 0)
    with without_privileges():
        code = cli("detect", "photos", "photos/pipe.jpg", "--model", checkpoint, "-o", "out.jsonl")[0]
    causes = {
        "000.png": "", "001.png": "", "loop.png": "symbolic links", "lost+found": "Folder photos/lost+found may not",
        "odd.tif": "Cannot read image photos/odd.tif", "sliver.png": "1,000,000 on a side", "pipe.jpg": "is a pipe",
    }  # fmt: skip
    assert code == 3
    for line, (name, cause) in zip(records("out.jsonl"), causes.items(), strict=True):
        assert line["image"] == f"photos/{name}"
        assert cause in line["error"] if cause else "detections" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--classes", ""], "--classes names no class"),
        (["--classes", ","], "--classes names no class"),
        (["--size", 100000], "not 100000 (--size)"),
        (["--batch-size", 10**9, "--buckets"], "(--batch-size)"),
        (["--save-images", "closed/seen"], "closed/seen"),
        (["-o", "closed/out.csv"], "closed/out.csv"),
        (["--model", "closed/model"], "closed/model"),
        (["--model", "private"], "private/model.safetensors may not be read"),
        (["--model", "pickled"], "pass --allow-pickle"),
    ],
)
def test_one_line_names_the_cause(cli, checkpoint, tmp_path, arguments, cause):
    os.mkdir("closed", 0)
    (save_checkpoint(tmp_path / "private") / "model.safetensors").chmod(0)
    (save_checkpoint(tmp_path / "pickled") / "model.safetensors").rename("pickled/pytorch_model.bin")
    with without_privileges():
        code, _, messages = cli("detect", "photos", "--model", checkpoint, "--quiet", *arguments)
    assert (code, messages.count("\n")) == (1, 1)
    assert cause in messages


def test_training_below_a_closed_folder(cli, checkpoint, tmp_path):
    os.mkdir("closed", 0)
    data = write_dataset(tmp_path / "data")
    with without_privileges():
        code, _, messages = cli("train", "--model", checkpoint, "--data", data, "-o", "closed/run")
    assert (code, messages.count("\n"), "closed/run" in messages) == (1, 1, True)


def test_running_out_of_memory_names_the_flags(cli, checkpoint, monkeypatch):
    monkeypatch.setattr("accel_detr.detection.preparing.resize", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    code, _, messages = cli("detect", "photos", "--model", checkpoint, "--quiet")
    assert (code, messages.count("\n"), "smaller --batch-size or --size" in messages) == (1, 1, True)


@pytest.mark.parametrize("case", ["rt-detr", "lw-detr"])
@pytest.mark.parametrize("command", ["detect", "train"])
def test_a_size_with_fewer_positions_than_queries_names_the_smallest_that_works(cli, tmp_path, case, command):
    import transformers

    from tests.support import tiny

    if case not in tiny.CASES or not hasattr(transformers, "LwDetrConfig" if case == "lw-detr" else "RTDetrConfig"):
        pytest.skip("this transformers lacks the family")
    model = save_model(tmp_path / "model", case, num_queries=300)
    job = (
        ["detect", "photos"] if command == "detect" else ["train", "--data", write_dataset(tmp_path / "d"), "-o", "run"]
    )
    code, _, messages = cli(*job, "--model", model, "--size", 32, "--quiet")
    assert (code, messages.count("\n")) == (1, 1)
    smallest = int(messages.partition("smallest size that works is ")[2].split()[0])
    assert [cli("detect", "photos", "--model", model, "--size", size)[0] for size in (smallest - 32, smallest)] == [
        1,
        0,
    ]


def test_results_that_cannot_be_printed(checkpoint, capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["detect", "photos", "--model", str(checkpoint), "--quiet"]) == 1
    assert (
        capsys.readouterr().err
        == "error: Cannot write the results (No space left on device). Make room, or choose another place.\n"
    )


@pytest.mark.parametrize("log", ["full", "cut"])
def test_a_lost_log_does_not_stop_the_run(checkpoint, monkeypatch, log):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as cut, open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full if log == "full" else cut)
        assert main(["detect", "photos", "--model", str(checkpoint), "-o", "out.jsonl"]) == 0
        sys.stderr.flush()
    assert len(records("out.jsonl")) == 2


@pytest.mark.slow
def test_with_the_log_closed_no_library_prints_into_the_results(checkpoint):
    tiff = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(tiff, "TIFF", compression="tiff_adobe_deflate")
    Path("photos/noisy.tif").write_bytes(tiff.getvalue()[:8] + bytes(50) + tiff.getvalue()[58:])  # libtiff complains
    command = [*ACCEL_DETR, "detect", "photos", "--model", checkpoint, "-o", "out.jsonl"]
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *command]).returncode == 3
    assert ["error" in line for line in records("out.jsonl")] == [False, False, True]
