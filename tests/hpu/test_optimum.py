"""With the real optimum-habana, which patches transformers for the whole process. It runs on the stand-in bridge."""

import copy
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

import accel_detr
from accel_detr.backend import TrainerKit
from accel_detr.hpu import bridge, mode
from accel_detr.hpu.backend import HpuBackend
from tests.hpu.process import run_python
from tests.support.checks import assert_same_outputs
from tests.support.shapes import distance, save_model, weights, write_dataset
from tests.support.tiny import padded_batch, random_labels, stock_model

CASES = ("detr", "detr-native", "detr-segmentation", "conditional", "deformable", "rt-detr", "grounding-dino")
needs_optimum = pytest.mark.skipif(
    not (importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.habana")),
    reason="needs the hpu extra, which needs transformers 4.55",
)


@needs_optimum
def test_models_optimized_before_and_after_the_patches_are_right_and_gaudi_trainer_trains(tmp_path):
    lines = run_python(tmp_path, ["-m", "tests.hpu.test_optimum", tmp_path], mode="1").splitlines()
    assert lines[-len(CASES) - 1 :] == [*CASES, "GaudiTrainer"]


def main():
    stock = {case: stock_model(case) for case in CASES}
    expected = {case: model(**padded_batch(model), labels=random_labels()) for case, model in stock.items()}
    early = {case: accel_detr.optimize(copy.deepcopy(model), "hpu") for case, model in stock.items()}

    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    adapt_transformers_to_gaudi()
    with pytest.raises(AttributeError, match="get_targets_without_no_objects"):  # the patches are in force
        stock["deformable"](**padded_batch(stock["deformable"]), labels=random_labels())
    for case in CASES:
        for model in (early[case], accel_detr.optimize(stock[case], "hpu")):
            outputs = model(**padded_batch(model), labels=random_labels())
            assert_same_outputs(lambda: expected[case], lambda: outputs, {})  # noqa: B023
            torch.testing.assert_close(outputs.loss, expected[case].loss, rtol=1e-3, atol=0)
            model.train()(**padded_batch(model), labels=random_labels()).loss.backward()
            assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
        print(case)


def gaudi_trainer_kit():
    is_lazy = bridge.get().is_lazy
    os.environ[mode.VARIABLE] = str(int(is_lazy))  # optimum-habana takes an unset one for lazy
    from optimum.habana import GaudiConfig, GaudiTrainer, GaudiTrainingArguments

    options = {"use_habana": True, "use_lazy_mode": is_lazy, "ddp_find_unused_parameters": True}
    return TrainerKit(GaudiTrainer, GaudiTrainingArguments, options, {"gaudi_config": GaudiConfig()})


def train_and_resume(folder):
    """As far as the stand-in goes: the real GaudiTrainer and its arguments in lazy mode, on CPU tensors."""
    from habana_frameworks.torch import core

    model, data = folder / "model", write_dataset(folder / "data")
    callers = set()

    def note_caller():
        callers.add(sys._getframe(2).f_code.co_filename)
        if (folder / "cut/checkpoints/checkpoint-6/complete").exists() and not (folder / "was cut").exists():
            (folder / "was cut").touch()
            raise KeyboardInterrupt

    core.listeners.append(note_caller)
    HpuBackend.trainer_kit = lambda _: gaudi_trainer_kit()
    options = {"epochs": 2, "batch_size": 2, "precision": "bf16", "save_every": 3, "progress": False}
    options["keep_dropout"] = True
    accel_detr.train(model, data, folder / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        accel_detr.train(model, data, folder / "cut", **options)
    accel_detr.train(model, data, folder / "cut", resume=True, **options)
    assert distance(weights(folder / "whole/last"), weights(folder / "cut/last")) == 0
    assert any(name.endswith("optimum/habana/transformers/trainer.py") for name in callers)
    print("GaudiTrainer")


if __name__ == "__main__":
    save_model(Path(sys.argv[1], "model"), dropout=0.1)  # the patched stock model runs on a Gaudi only
    main()
    train_and_resume(Path(sys.argv[1]))
