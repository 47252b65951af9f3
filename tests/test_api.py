"""An optimized model is still the user's model."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import accel_detr
from accel_detr.bench.synthetic import random_inputs
from tests.support import tiny
from tests.support.checks import assert_same_gradients, assert_same_outputs
from tests.support.tiny import cases, model_pair, padded_batch, random_labels, stock_model


def structure(model):
    return [(name, type(module), set(vars(module))) for name, module in model.named_modules()]


def prepared(model):
    return accel_detr.explain(model).convolutions.prepared


@pytest.mark.slow
def test_import_loads_no_torch_and_writes_nothing(tmp_path):
    script = "import sys, accel_detr; assert 'torch' not in sys.modules; accel_detr.optimize; import torch; "
    script += "assert not torch.cuda.is_initialized()"
    environment = {"HOME": str(tmp_path), "ACCEL_DETR_CACHE": str(tmp_path / "kernels")}
    environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a Gaudi's bridge keeps logs in the home folder
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
    assert not list(tmp_path.iterdir())


@cases()
def test_same_object_parameters_and_state_dict_and_restore_undoes_all(case):
    model = stock_model(case)
    before, parameters, state = structure(model), list(model.parameters()), copy.deepcopy(model.state_dict())
    config, signature = model.config.to_dict(), inspect.signature(model.forward)

    assert accel_detr.optimize(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(state)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.config.to_dict() == config
    assert inspect.signature(model.forward) == signature
    assert structure(model) != before

    assert accel_detr.restore(model) is model
    assert structure(model) == before
    assert accel_detr.explain(model).backend is None


@cases()
def test_save_pretrained_writes_the_same_files(case, tmp_path):
    stock, optimized = model_pair(case)
    assert_same_outputs(stock, optimized)
    if not tiny.V5 and case in ("deformable-refine", "deformable-two-stage"):
        pytest.skip("stock 4.55 cannot save these")
    stock.save_pretrained(tmp_path / "stock")
    optimized.save_pretrained(tmp_path / "optimized")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "optimized" / file.name).read_bytes() == file.read_bytes()


def test_new_instances_of_its_class_are_stock(tmp_path):
    stock, optimized = model_pair("detr-native")
    optimized.save_pretrained(tmp_path)
    reloaded = type(optimized).from_pretrained(tmp_path)
    assert type(reloaded) is type(type(optimized)(optimized.config)) is type(stock)
    assert_same_outputs(stock, reloaded)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_optimized_and_independent(duplicate):
    stock, optimized = model_pair()
    assert_same_outputs(stock, optimized)
    twin = duplicate(optimized)
    accel_detr.restore(optimized)
    assert_same_outputs(stock, twin)
    assert prepared(twin) > 0


def test_a_second_optimize_replaces_the_first():
    stock, optimized = model_pair()
    first = accel_detr.explain(optimized)
    second = accel_detr.explain(accel_detr.optimize(optimized, "reference"))
    assert (first.backend, second.backend) == ("cpu", "reference")
    assert second.replaced == accel_detr.explain(model_pair(backend="reference")[1]).replaced
    assert_same_outputs(stock, optimized)
    assert structure(accel_detr.restore(optimized)) == structure(stock)


@pytest.mark.parametrize(("option", "message"), [("backend", "Unknown backend 'x'"), ("precision", "fp32, bf16, fp16")])
def test_a_refused_call_changes_nothing(option, message):
    _, optimized = model_pair()
    before = structure(optimized)
    with pytest.raises(accel_detr.AccelDetrError, match=message):
        accel_detr.optimize(optimized, **{option: "x"})
    assert structure(optimized) == before


def test_to_float64():
    stock, optimized = model_pair("detr-native")
    assert_same_outputs(stock, optimized)
    pixels = torch.randn(1, 3, 64, 64, dtype=torch.float64)
    with torch.no_grad():
        assert_close(optimized.double()(pixels).logits, stock.double()(pixels).logits, rtol=1e-10, atol=1e-10)


def test_inputs_follow_the_model():
    model = accel_detr.optimize(stock_model().to("meta"))
    inputs = padded_batch(model)
    assert model(**inputs).logits.device.type == "meta"
    assert inputs["pixel_values"].is_cpu


def test_inference_mode_then_training():
    stock, optimized = model_pair()
    with torch.inference_mode():
        assert_same_outputs(stock, optimized)
    assert_same_outputs(stock, optimized)
    for model in (stock, optimized):
        model(**padded_batch(model), labels=random_labels()).loss.backward()
    assert_same_gradients(stock, optimized)


def test_threads_share_one_model():
    stock, optimized = model_pair()
    batches = [random_inputs(stock.config, 1, 64 + 32 * (seed % 3), 96, seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(torch.no_grad()(lambda inputs: optimized(**inputs).logits), batches))
    with torch.no_grad():
        assert_close(actual, [stock(**inputs).logits for inputs in batches], rtol=0, atol=1e-3)
    assert prepared(optimized) > 0


def test_other_models_are_untouched_even_with_a_shared_config():
    bystander = stock_model()
    inputs = padded_batch(bystander)
    before, logits = structure(bystander), bystander(**inputs).logits
    implementation = bystander.config._attn_implementation
    accel_detr.optimize(type(bystander)(bystander.config))(**inputs)
    assert structure(bystander) == before
    assert bystander.config._attn_implementation == implementation
    assert torch.equal(bystander(**inputs).logits, logits)


def test_hooks_see_what_they_would_in_stock():
    def features(model):
        seen = []
        for module in model.modules():
            if type(module).__name__ == "BasicBlock":
                module.register_forward_hook(lambda _, args, output: seen.extend([args[0], output]))
        with torch.no_grad():
            model(**padded_batch(model))
        return seen

    stock, optimized = model_pair()
    expected = features(stock)
    assert expected
    assert_close(features(optimized), expected, rtol=1e-4, atol=1e-4)
    assert prepared(optimized) == accel_detr.explain(model_pair()[1]).convolutions.fused


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj", "conv2"], modules_to_save=["bbox_predictor"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("adapter_first", [True, False])
def test_lora(adapter_first):
    stock = with_lora(stock_model())
    if adapter_first:
        optimized = accel_detr.optimize(with_lora(stock_model()))
    else:
        optimized = accel_detr.optimize(stock_model())
        assert_same_outputs(stock_model(), optimized)
        optimized = with_lora(optimized)
    assert_same_outputs(stock, optimized)
    assert prepared(optimized) > 0
    with optimized.disable_adapter():
        assert_same_outputs(stock_model(), optimized)
    for model in (stock, optimized):
        model.train()(**padded_batch(model), labels=random_labels()).loss.backward()
    assert_same_gradients(stock, optimized)
    assert_same_outputs(stock.eval(), optimized.eval().merge_and_unload())


@pytest.mark.usefixtures("half_hardware")
def test_heads_stay_in_fp32_after_an_adapter_is_merged():
    model = accel_detr.optimize(with_lora(stock_model()), precision="bf16").merge_and_unload()
    assert model(**padded_batch(model)).pred_boxes.dtype == torch.float32


def test_an_adapter_merged_between_two_calls():
    stock, optimized = model_pair()
    assert_same_outputs(stock, optimized)
    assert_same_outputs(with_lora(stock), with_lora(optimized).merge_and_unload())


@pytest.mark.parametrize("padded", [False, True])
def test_trainer_takes_the_same_steps(tmp_path, padded):
    stock, optimized = model_pair()
    samples = [
        {"pixel_values": torch.randn(3, 64, 64), "labels": label, "unused": 0} for label in random_labels((1, 2, 3, 1))
    ]

    def collate(batch):
        assert all(sample.keys() == {"pixel_values", "labels"} for sample in batch)  # Trainer read the signature
        return {"pixel_values": torch.stack([s["pixel_values"] for s in batch]), "labels": [s["labels"] for s in batch]}

    def collate_padded(batch):
        return collate(batch) | {"labels": accel_detr.pad_targets(collate(batch)["labels"])}

    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, max_steps=3, optim="sgd", learning_rate=0.1, report_to=[], use_cpu=True
    )
    transformers.Trainer(stock, arguments, collate, samples).train()
    trainer = transformers.Trainer(optimized, arguments, collate_padded if padded else collate, samples, samples)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    assert not torch.equal(stock.class_labels_classifier.weight, stock_model().class_labels_classifier.weight)
    assert_same_outputs(stock.eval(), optimized.eval())


@cases("detr", "deformable", "rt-detr")
def test_jit_trace_records_the_real_parameters_and_takes_other_batch_sizes(case):
    class Boxes(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, pixels):
            return self.model(pixels).pred_boxes

    stock, optimized = model_pair(case)
    with torch.no_grad():
        traced = torch.jit.trace(Boxes(optimized), torch.randn(1, 3, 64, 64), check_trace=False)
        optimized.load_state_dict(stock_model(case, seed=1).state_dict())
        pixels = torch.randn(2, 3, 64, 64)
        assert_close(traced(pixels), stock_model(case, seed=1)(pixels).pred_boxes, rtol=0, atol=1e-4)
        assert not torch.allclose(traced(pixels), stock(pixels).pred_boxes, atol=1e-3)


def test_a_backend_without_graphs_gives_one_notice_and_the_right_result():
    with pytest.warns(accel_detr.Notice, match="reference backend has no graphs") as notices:
        stock, optimized = model_pair(backend="reference", graphs=True)
    assert len(notices) == 1
    assert notices[0].filename == tiny.__file__
    assert_same_outputs(stock, optimized)
    assert "graphs: the reference backend has no graphs" in str(accel_detr.explain(optimized))


def test_explain_names_what_was_and_was_not_replaced():
    report = accel_detr.explain(model_pair("detr-native")[1])
    assert (report.backend, report.mode, report.precision) == ("cpu", "eager", "fp32")
    assert report.replaced["fused attention layers"] == 6
    assert "23 (23 norms, 6 residuals, 19 activations" in str(report)
    assert "1 of 24 convolutions" in report.not_replaced
    assert str(accel_detr.explain(stock_model())).endswith("not optimized")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(1, 1),
        lambda: "facebook/detr-resnet-50",
        lambda: transformers.ResNetModel(tiny.resnet()["backbone_config"]),
    ],
)
def test_an_unsupported_model_gets_the_list_of_supported_ones(make):
    with pytest.raises(accel_detr.UnsupportedModelError, match="DETR, Table Transformer, Conditional DETR, DAB-DETR"):
        accel_detr.optimize(make())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.ModuleList([stock_model(), stock_model()]), "holds 2 models"),
        (lambda: stock_model().model.encoder, "Pass the whole model"),
    ],
)
def test_not_exactly_one_model(make, message):
    with pytest.raises(accel_detr.UnsupportedModelError, match=message):
        accel_detr.optimize(make())


@torch.no_grad()
def test_a_forward_that_was_replaced_before_optimize_gets_a_notice(half_hardware):
    model = stock_model()
    model.forward = functools.partial(model.forward, return_dict=True)
    with pytest.warns(accel_detr.Notice, match="model.forward was replaced before optimize"):
        accel_detr.optimize(model, precision="bf16")
    assert model(torch.ones(1, 3, 64, 64)).last_hidden_state.dtype == torch.float32
    assert accel_detr.explain(model).precision == "fp32"
