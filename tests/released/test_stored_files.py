"""Pickled optimized models, and a `detect` run that was cut off in the middle of a line."""

import json
import lzma
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import accel_detr
from tests.released.make_pickled_detector import PIXELS, file_of
from tests.released.make_stored_files import DETECT, FOLDER, some_pixels
from tests.support.photos import save_photos


@pytest.mark.usefixtures("half_hardware")
@pytest.mark.parametrize(("name", "tolerance"), [("detr", 1e-4), ("deformable", 1e-4), ("detr-bf16", 0.15)])
def test_a_pickled_model_is_still_optimized_and_can_be_restored(name, tolerance):
    stored = pickle.loads(lzma.decompress((FOLDER / f"{name}.pickle.xz").read_bytes()))
    model = stored["model"]
    with torch.no_grad():
        assert_close(model(some_pixels()).logits, stored["logits"], rtol=0, atol=tolerance)
    report = accel_detr.explain(model)
    assert (report.replaced, report.precision) == (stored["replaced"], "bf16" if "bf16" in name else "fp32")
    assert report.convolutions.prepared == report.convolutions.fused > 0

    labels = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]])}]
    assert pickle.loads(pickle.dumps(model))(some_pixels(), labels=labels).loss.isfinite()
    assert_close(accel_detr.restore(model)(some_pixels()).logits, stored["logits"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("commit", ["19328ee", "c0f9772"])
def test_a_pickled_detector_finds_what_it_found(commit):
    stored = pickle.loads(lzma.decompress(file_of(commit).read_bytes()))
    for detector in (stored["detector"], pickle.loads(pickle.dumps(stored["detector"]))):
        (result,) = detector([PIXELS])
        distances = torch.cdist(torch.tensor(stored["boxes"]), torch.from_numpy(result.boxes), p=torch.inf)
        assert (len(result), distances.amin(1).max() < 0.01) == (len(stored["boxes"]), True)


def test_a_cut_off_journal_is_completed_with_its_own_settings_only(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "run"))
    save_photos(Path("photos"), 4)
    settings = Path(".out.jsonl.settings")
    settings.write_text(settings.read_text().replace('"/photographs"', json.dumps(str(Path.cwd()))))
    cut_off = Path("out.jsonl").read_text().splitlines()

    assert "begun with --size unset" in cli(*DETECT, "-o", "out.jsonl", "--resume", "--size", 32)[2]
    assert "Images: 4 (2 of them earlier)" in cli(*DETECT, "-o", "out.jsonl", "--resume")[2]
    lines, unbroken = (Path(name).read_text().splitlines() for name in ("out.jsonl", "unbroken.jsonl"))
    assert lines[:2] == cut_off[:2]
    for actual, expected in zip(map(json.loads, lines), map(json.loads, unbroken), strict=True):
        assert actual["image"] == expected["image"]
        numbers = ([[found["score"], *found["box"]] for found in r["detections"]] for r in (actual, expected))
        assert_close(*numbers, rtol=1e-3, atol=0)


def test_every_name_that_an_old_pickle_may_hold_is_found():
    """The list has each module of 19328ee and c0f9772 with its overrides, losses and backends."""
    for line in Path(__file__).with_name("pickled_names.txt").read_text().splitlines():
        module, *names = line.split()
        for name in names:
            assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))
