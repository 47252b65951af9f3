"""A run folder in format 1, which was cut off in its first epoch."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import accel_detr
from accel_detr.training.recipe import Recipe
from tests.released.make_train_run import FOLDER, OPTIONS, write_data
from tests.support.photos import write_json
from tests.support.shapes import distance, script_validation, weights


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FOLDER / "cut", tmp_path / "run")


def test_it_ends_as_the_release_would_have_ended_it_also_if_cut_off_again(run, monkeypatch):
    data, expected = write_data(), load_file(FOLDER / "unbroken.safetensors")
    still_to_go = distance(weights(run / "last"), expected)
    with monkeypatch.context() as patch:
        script_validation(patch, 0.5)
        with pytest.raises(StopIteration):  # at the last validation
            accel_detr.train("model", data, run, resume=True, **OPTIONS)
    assert Recipe.read(run / "checkpoints/checkpoint-6", unwritten=None).keeps_dropout
    accel_detr.train("model", data, run, resume=True, **OPTIONS)
    # Adam magnifies the rounding of gradients that are zero, which differs between CPUs.
    assert distance(weights(run / "last"), expected) < 0.02 * still_to_go
    assert json.loads((run / "config.json").read_text())["auxiliary_loss"]
    assert json.loads((run / "run.json").read_text())["format"] == 1


def test_it_kept_no_start_so_its_output_is_the_best_epoch(cli, run, monkeypatch):
    script_validation(monkeypatch, 0, 0)
    flags = ["--epochs", 2, "--batch-size", 2, "--classes", "blue", "--size", 96, "--resume"]
    output = cli("train", "--model", "model", "--data", write_data(), "-o", run, *flags)[1]
    assert "did not improve" in output
    assert f"{run} holds epoch 2." in output
    assert distance(weights(run), weights(run / "last")) == 0


@pytest.mark.parametrize("change", [{"ignore": 1}, {"attributes": {"rotation": 30}}])
def test_it_resumes_with_labels_that_the_release_misread_but_not_with_others(run, change):
    data = write_data()
    file = next(Path(data).glob("train/*.json"))
    document = json.loads(file.read_text())
    note = next(note for note in document["annotations"] if note["category_id"] == 10)
    note["bbox"][0] += 1
    write_json(file, document)
    with pytest.raises(ValueError, match="begun with labels"):
        accel_detr.train("model", data, run, resume=True, **OPTIONS)
    note["bbox"][0] -= 1
    note |= change
    write_json(file, document)
    with pytest.warns(UserWarning, match="not read as when an earlier release began"):
        assert len(accel_detr.train("./model/", data, run, resume=True, **OPTIONS).ap_by_epoch) == 3


@pytest.mark.parametrize("folder", ["last", "checkpoints/checkpoint-3"])
def test_its_models_learnt_without_the_canvas_that_they_were_saved_with(run, folder):
    file = run / folder / "preprocessor_config.json"
    write_json(file, json.loads(file.read_text()) | {"pad_size": {"height": 256, "width": 256}})
    assert accel_detr.Detector.from_pretrained(run / folder).preprocessing.sizing.frame is None
    (run / "run.json").unlink()
    assert accel_detr.Detector.from_pretrained(run / folder).preprocessing.sizing.frame == (256, 256)
