"""`train` with the bridge alone."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import accel_detr
from accel_detr import registry
from accel_detr.hpu.training import state_on_cpu
from accel_detr.models.compat.transformers4 import make_savable
from accel_detr.training.run_folder import RunFolder
from accel_detr.training.settings import Settings
from accel_detr.training.trainer import kit_of, make_arguments
from tests.support import lazy as lazy_device
from tests.support.example import EXAMPLE
from tests.support.shapes import distance, save_model, weights, write_dataset
from tests.support.tiny import cases, stock_model

OPTIONS = {"epochs": 1, "batch_size": 2, "progress": False}
MODES = pytest.mark.parametrize("mode", ["1", "0"], ids=["lazy", "eager"])


@pytest.fixture
def gaudi(standin, monkeypatch):
    """A function that installs release 1.19, which has no fused AdamW, and no optimum-habana."""
    monkeypatch.setitem(sys.modules, "optimum.habana", None)
    return lambda mode="1": standin(release="1.19", mode=mode)


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data")


def first_loss(run):
    (state,) = run.glob("checkpoints/*/trainer_state.json")
    return next(entry["loss"] for entry in json.loads(state.read_text())["log_history"] if "loss" in entry)


@MODES
def test_accumulated_batches_give_the_cpus_loss_and_weights(gaudi, mode, data, tmp_path):
    model, options = save_model(tmp_path / "model"), OPTIONS | {"accumulate": 4}
    accel_detr.train(model, data, tmp_path / "cpu", backend="cpu", **options)
    bridge = gaudi(mode)
    accel_detr.train(model, data, tmp_path / "hpu", backend="hpu", **options)
    assert first_loss(tmp_path / "hpu") == pytest.approx(first_loss(tmp_path / "cpu"), rel=1e-4)
    assert distance(weights(tmp_path / "hpu/last"), weights(tmp_path / "cpu/last")) < 2e-3
    assert bridge.hpu.has_dynamic_shapes == (mode == "0")


@cases("deformable-two-stage", "rf-detr", exhaustive=["d-fine", "lw-detr", "deimv2"])
def test_a_checkpoint_holds_what_the_cpus_does(gaudi, case, data, tmp_path):
    model = save_model(tmp_path / "model", case, shallow=False)
    gaudi()
    accel_detr.train(model, data, tmp_path / "run", precision="bf16", **OPTIONS | {"batch_size": 8})
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "run/last"))
    assert before.keys() == after.keys()
    assert (
        distance(
            {
                name: t
                for name, t in before.items()
                if t.shape == after[name].shape and "class" not in name and "score" not in name
            },
            after,
        )
        > 0
    )


@pytest.mark.parametrize(("begun_on", "mode"), [("hpu", "1"), ("hpu", "0"), ("cpu", "1")])
def test_a_cut_run_resumes(gaudi, begun_on, mode, data, tmp_path, monkeypatch):
    model, options = save_model(tmp_path / "model", dropout=0.1), OPTIONS | {"save_every": 2, "keep_dropout": True}
    commit = RunFolder.commit

    def commit_and_stop(folder, step):
        commit(folder, step)
        raise KeyboardInterrupt

    if begun_on == "hpu":
        gaudi(mode)
    accel_detr.train(model, data, tmp_path / "whole", **options)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "commit", commit_and_stop)
        with pytest.raises(KeyboardInterrupt):
            accel_detr.train(model, data, tmp_path / "cut", **options)
    if begun_on == "cpu":
        gaudi(mode)
    accel_detr.train(model, data, tmp_path / "cut", resume=True, **options)
    assert distance(weights(tmp_path / "whole/last"), weights(tmp_path / "cut/last")) <= (begun_on == "cpu") * 0.05


def test_weights_without_storage_are_saved_with_their_ties(gaudi, tmp_path):
    lazy_device.start()
    stock = make_savable(stock_model("deformable-refine"))
    stock.save_pretrained(tmp_path / "cpu", safe_serialization=True)
    gaudi()
    kit = kit_of(registry.select("hpu", stock.device).backend)
    trainer = kit.trainer(
        make_savable(stock_model("deformable-refine")), kit.arguments(tmp_path, use_cpu=True, report_to=[])
    )
    trainer.model.to("lazy")
    assert {tensor.device.type for tensor in state_on_cpu(trainer.model).values()} == {"cpu"}
    trainer.save_model(tmp_path / "lazy")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("lazy", "cpu")))


def test_the_choice_of_the_device_and_of_hccl_is_left_to_accelerate(gaudi, monkeypatch, tmp_path):
    gaudi()
    monkeypatch.setenv("WORLD_SIZE", "8")
    kit = kit_of(registry.select("hpu", torch.device("cpu")).backend)
    assert issubclass(kit.trainer, transformers.Trainer)
    recorded = kit._replace(arguments=lambda **options: type("Arguments", (), options | {"n_gpu": 1}))
    arguments = make_arguments(recorded, Settings(), tmp_path, torch.device("hpu"))
    assert (arguments.use_cpu, arguments.ddp_backend, arguments.optim) == (False, None, "adamw_torch")


def test_the_example_script_needs_no_fused_optimizer(gaudi, data, tmp_path, monkeypatch):
    model, annotations = save_model(tmp_path / "model"), data / "train/_annotations.coco.json"
    document = json.loads(annotations.read_text())
    document["annotations"] = [note | {"category_id": 1, "area": 1} for note in document["annotations"]]
    annotations.write_text(json.dumps(document))
    gaudi()
    with pytest.raises(NotImplementedError, match="_fused_adamw_"):
        torch._fused_adamw_(
            *[[torch.ones(1)]] * 4,
            [],
            [torch.ones(())],
            lr=1,
            beta1=0,
            beta2=0,
            weight_decay=0,
            eps=1,
            amsgrad=False,
            maximize=False,
        )
    paths = {"model": model, "annotations": annotations, "images": data / "train"}
    monkeypatch.setattr(sys, "argv", ["", *(f"--{k}={v}" for k, v in (paths | {"output": tmp_path / "out"}).items())])
    runpy.run_path(str(Path(EXAMPLE).with_name("own_trainer.py")))
    assert 0 < distance(weights(model), weights(tmp_path / "out")) < 1
