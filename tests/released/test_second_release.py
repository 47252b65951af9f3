"""A run folder in format 2, which was cut off in its first epoch, and the models that its release pickled."""

import json
import lzma
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import accel_detr
from tests.released.make_second_release import DATA, FOLDER, OPTIONS
from tests.released.make_stored_files import some_pixels
from tests.support.shapes import distance, weights


@pytest.mark.filterwarnings("error::UserWarning:accel_detr")
def test_a_run_ends_as_its_release_would_have_ended_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, expected = shutil.copytree(FOLDER / "cut", tmp_path / "run"), load_file(FOLDER / "unbroken.safetensors")
    still_to_go = distance(weights(run / "last"), expected)
    accel_detr.train("model", DATA, run, resume=True, **OPTIONS)
    # Adam magnifies the rounding of gradients that are zero, which differs between CPUs.
    assert distance(weights(run / "last"), expected) < 0.02 * still_to_go
    assert json.loads((run / "run.json").read_text())["format"] == 2


@pytest.mark.filterwarnings("ignore:accel_detr. int8 is off")  # on a CPU without it
@pytest.mark.parametrize(("name", "tolerance"), [("detr", 1e-4), ("deformable", 1e-4), ("detr-int8", 0.005)])
def test_a_pickled_model_is_still_optimized_and_can_be_restored(name, tolerance):
    stored = pickle.loads(lzma.decompress((FOLDER / f"{name}.pickle.xz").read_bytes()))
    model = stored["model"]
    report = accel_detr.explain(model)
    assert (report.replaced, report.precision) == (stored["replaced"], "int8" if "int8" in name else "fp32")
    with torch.no_grad():
        logits = model(some_pixels()).logits
    convolutions = accel_detr.explain(model).convolutions
    assert convolutions.prepared == convolutions.fused > 0
    assert_close(accel_detr.restore(model)(some_pixels()).logits, stored["logits"], rtol=0, atol=tolerance)
    # int8 rounds by the CPU's instructions, so its peer is the same weights, optimized here.
    with torch.no_grad():
        assert torch.equal(logits, accel_detr.optimize(model, "cpu", report.precision)(some_pixels()).logits)
    if report.precision == "fp32":
        assert_close(logits, stored["logits"], rtol=0, atol=tolerance)
