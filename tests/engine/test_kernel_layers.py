"""Whole models on the CPU's dense kernels, wide enough to reach every one of them."""

import copy
import weakref

import pytest
import torch
from skimage import data
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import accel_detr
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.synthetic import family_config, random_model
from accel_detr.checkpoints.loading import load_model
from accel_detr.cpu import buffers
from accel_detr.models.layers import deformable
from tests.support import tiny
from tests.support.checks import assert_same_outputs
from tests.support.dense import needs_dense_kernels
from tests.support.ops import RecordedOps
from tests.support.tiny import cases, model_pair, padded_batch

pytestmark = needs_dense_kernels


def wide_detr():
    sizes = {"embedding_size": 32, "hidden_sizes": [128] * 4, "depths": [1] * 4, "out_indices": [1, 2, 3, 4]}
    return random_model(family_config("detr", **tiny.transformer(**tiny.native_backbone("resnet", **sizes))))


def kernels_used(stock, optimized, size=(200, 260)):
    with OperatorCounts() as operators:
        assert_same_outputs(stock, optimized, padded_batch(stock, *size))
    return operators.dense_kernel_calls


def test_every_kernel_runs_and_the_outputs_equal_stock():
    used = kernels_used(wide_detr(), accel_detr.optimize(wide_detr(), "cpu"))
    linear = 1 + 2 * 5 + 2 * 8  # the projection, the encoder and the decoder, with queries and keys joined
    assert used == {
        "convolve": 16,
        "convolve_winograd": 1,
        "max_pool": 1,
        "linear_fp32": linear,
        "attention": 2,
        "add_layer_norm": 2 * 2 + 2 * 4 + 1,  # the decoder's last norm also follows each layer, for the auxiliary loss
    }


@cases(*tiny.DETECTORS)
def test_every_family_equals_stock_with_even_its_smallest_layers_on_the_kernels(case, monkeypatch):
    monkeypatch.setattr("accel_detr.cpu.functional._FEWEST_ROWS", 1)
    monkeypatch.setattr(buffers, "SMALLEST_POOLED", 1)
    used = kernels_used(*model_pair(case), size=(96, 128))
    assert used["linear"] + used["linear_fp32"] > 10
    assert used["add_layer_norm"]


@pytest.mark.pretrained
@torch.no_grad()
def test_on_a_photo_they_round_little_more_than_stock_does():
    stock = load_model("facebook/detr-resnet-50")
    pixels = torch.from_numpy(data.coffee()[::3, ::3]).permute(2, 0, 1)[None] / 58 - 2
    exact = copy.deepcopy(stock).double()(pixels.double()).encoder_last_hidden_state

    def error(model):
        return (model(pixels).encoder_last_hidden_state - exact).norm()

    allowed = 3 * error(stock)
    with OperatorCounts() as operators:
        assert error(accel_detr.optimize(stock, "cpu")) < allowed
    assert operators.dense_kernel_calls["convolve_winograd"] == 13


def test_they_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", "0")
    assert not kernels_used(wide_detr(), accel_detr.optimize(wide_detr(), "cpu"))


def test_another_word_for_off_gets_a_notice(monkeypatch):
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", "off")
    with pytest.warns(accel_detr.Notice, match="=off is ignored. Set it to 0 or 1"):
        accel_detr.optimize(tiny.stock_model("detr-native"))


def test_a_copy_chooses_again_for_the_machine_that_it_is_opened_on(monkeypatch):
    optimized = accel_detr.optimize(wide_detr(), "cpu")
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", "0")
    assert not kernels_used(wide_detr(), copy.deepcopy(optimized))


def test_a_cpu_without_fma_keeps_torchs_kernels(monkeypatch):
    monkeypatch.delenv("ACCEL_DETR_DENSE_KERNELS", raising=False)
    monkeypatch.setattr("accel_detr.cpu.backend.cpu_flags", lambda: frozenset({"asimd"}))
    assert not kernels_used(wide_detr(), accel_detr.optimize(wide_detr(), "cpu"))


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_without_a_compiler_there_is_one_notice_and_the_same_result(backend):
    with pytest.warns(accel_detr.Notice, match=r"install g\+\+"):
        optimized = accel_detr.optimize(wide_detr(), backend)
    assert not kernels_used(wide_detr(), optimized)
    assert "install g++" in str(accel_detr.explain(optimized))


def test_linear_weights_are_never_stale():
    stock, optimized = wide_detr(), accel_detr.optimize(wide_detr(), "cpu")
    kernels_used(stock, optimized)
    for model in (stock, optimized):
        for layer in model.model.encoder.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.data.neg_()  # as PEFT merges an adapter
    assert kernels_used(stock, optimized)["linear_fp32"]


@cases("detr-native", "deformable", "rt-detr")
def test_hooks_see_and_keep_what_they_would_in_stock(case, monkeypatch):
    monkeypatch.setattr(deformable, "_SAMPLE_COST", 0)
    seen = []
    for model in model_pair(case):
        outputs = {}
        for name, module in model.named_modules():
            if name.endswith(("fc1", "layer_norm", "sampling_offsets", "value_proj")):
                module.register_forward_hook(lambda _, __, y, name=name, outputs=outputs: outputs.update({name: y}))
        with torch.no_grad():
            model(**padded_batch(model))
        seen.append(outputs)
    assert_close(seen[1], seen[0], rtol=1e-3, atol=1e-3)


@cases("rt-detr", "rt-detr-v2", "rt-detr-v2-discrete")
def test_a_decoder_samples_before_it_projects_where_that_is_less_work(case, monkeypatch):
    stock, optimized = model_pair(case)
    calls = []
    for cost in (deformable._SAMPLE_COST, 0):
        monkeypatch.setattr(deformable, "_SAMPLE_COST", cost)
        calls.append(kernels_used(stock, optimized, (96, 128))["linear_fp32"])
    more_in_a_layer = stock.config.decoder_attention_heads - 1  # each head has a small product of its own
    assert calls[1] - calls[0] == stock.config.decoder_layers * more_in_a_layer


class OnlyForLinear(torch.Tensor):
    """As quantised weights are."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function is not torch.Tensor.unflatten
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def detach(self):
        return self


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse_csr, lambda weight: weight.as_subclass(OnlyForLinear)])
def test_special_weights_are_used_through_their_layer(convert, monkeypatch):
    monkeypatch.setattr(deformable, "_SAMPLE_COST", 0)
    stock, optimized = model_pair("rt-detr")
    for name, layer in optimized.named_modules():
        if name.endswith("value_proj"):
            layer.weight = nn.Parameter(convert(layer.weight.detach()), requires_grad=False)
    assert_same_outputs(stock, optimized)


@cases("detr-native", "deformable", "rt-detr")
def test_an_encoder_layer_calls_a_users_own_attention(case):
    stock = tiny.stock_model(case)
    for name, layer in stock.named_modules():
        if "encoder" in name and name.endswith("self_attn"):
            layer.__class__ = type("Mine", (type(layer),), {})
    assert_same_outputs(stock, accel_detr.optimize(copy.deepcopy(stock), "cpu"))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.skipif(not tiny.V5, reason="stock 4.55 cannot be mapped")
@torch.no_grad()
def test_vmap():
    stock, optimized = model_pair("deformable-refine")
    batch = padded_batch(stock)
    mapped = torch.vmap(lambda x, mask: optimized(x[None], mask[None]).logits[0])
    assert_close(mapped(batch["pixel_values"], batch["pixel_mask"]), stock(**batch).logits, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_forward_mode_derivatives_are_not_lost():
    layer = wide_detr().model.backbone
    optimized = accel_detr.optimize(wide_detr(), "cpu").model.backbone
    x, tangent = torch.randn(2, 1, 3, 64, 64)
    with forward_ad.dual_level():
        outputs = [m(forward_ad.make_dual(x, tangent), torch.ones(1, 64, 64)) for m in (layer, optimized)]
        expected, actual = (forward_ad.unpack_dual((y if tiny.V5 else y[0])[-1][0]).tangent for y in outputs)
    assert expected.abs().max() > 0
    assert_close(actual, expected)


@cases("rt-detr", "rt-detr-v2", "deformable-two-stage", "lw-detr")
@torch.no_grad()
def test_a_box_head_fuses_its_relus(case):
    heads = [[m for m in model.modules() if "PredictionHead" in type(m).__name__][-1] for model in model_pair(case)]
    x = torch.randn(100, heads[0].layers[0].in_features)
    with RecordedOps() as ops:
        actual = heads[1](x)
    assert (ops.count("relu"), ops.count("accel_detr_cpu::linear")) == (0, len(heads[0].layers))
    assert_close(actual, heads[0](x))


def test_results_are_not_overwritten_by_later_calls_and_training_frees_the_pool(monkeypatch):
    monkeypatch.setattr(buffers, "_pools", weakref.WeakValueDictionary())
    monkeypatch.setattr(buffers, "SMALLEST_POOLED", 1)
    model = accel_detr.optimize(wide_detr(), "cpu")
    with torch.no_grad():
        first = dict(model(torch.randn(1, 3, 200, 260), output_hidden_states=True))
        copies = accel_detr.common.tensors.map_tensors(torch.clone, first)
        model(torch.randn(1, 3, 200, 260))
    assert_close(first, copies, rtol=0, atol=0)
    assert buffers.shared_pool().size() > 0
    model.train()
    assert buffers.shared_pool().size() == 0
