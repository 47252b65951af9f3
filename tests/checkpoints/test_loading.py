import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from accel_detr.checkpoints.loading import load_model, load_processor
from accel_detr.errors import AccelDetrError
from tests.support.checks import assert_same_outputs
from tests.support.tiny import stock_model


@pytest.fixture
def folder(tmp_path):
    stock_model("detr-native").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("case", ["detr-native", "detr-segmentation", "conditional-native"])
def test_loads_the_class_that_was_saved_in_fp32(case, tmp_path):
    stock = stock_model(case).bfloat16()
    stock.save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert type(model) is type(stock)
    assert_same_outputs(stock.float(), model)


def test_pickled_weights_load_only_on_request(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(AccelDetrError, match="--allow-pickle"):
        load_model(folder)
    assert_same_outputs(stock_model("detr-native"), load_model(folder, allow_pickle=True))


def test_a_checkpoints_own_code_never_runs(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.C"}}))
    with pytest.raises(AccelDetrError, match="custom code"):
        load_model(folder)
    assert not (folder / "ran").exists()


def test_missing_weights_are_reported(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["class_labels_classifier.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match="class_labels_classifier.weight"):
        load_model(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "files are whole"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "'bert' model. Supported"),
    ],
)
def test_a_damaged_folder_gives_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(AccelDetrError, match=message) as error:
        load_model(folder)
    assert str(folder) in str(error.value)
    assert "\n" not in str(error.value)


def test_wrong_paths(folder):
    with pytest.raises(AccelDetrError, match="does not exist"):
        load_model(folder / "none")
    with pytest.raises(AccelDetrError, match="Give the folder"):
        load_model(folder / "model.safetensors")
    with pytest.raises(AccelDetrError, match=r"no preprocessor_config\.json"):
        load_processor(folder)


def test_weights_are_not_rounded_to_the_type_that_the_config_names(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}))
    torch.testing.assert_close(load_model(folder).state_dict(), stock_model("detr-native").state_dict(), rtol=0, atol=0)
