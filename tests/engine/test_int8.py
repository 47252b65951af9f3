"""Whole models in int8, in bf16 on our own kernels, and with the precision left to us."""

import copy
import itertools
import pickle

import pytest
import torch
from skimage import data
from torch.nn.functional import interpolate

import accel_detr
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.photos import pair_up
from accel_detr.common.query_selection import QuerySelection
from accel_detr.cpu import kernel_choice, kernel_table, native, packed_weights
from accel_detr.engine.kernel_layers import FloatLinear
from benchmarks import vit_error
from tests.support import tiny
from tests.support.checks import assert_same_outputs, assert_same_training
from tests.support.dense import needs_dense_kernels
from tests.support.ops import RecordedOps
from tests.support.tiny import cases, model_pair, padded_batch, stock_model

pytestmark = needs_dense_kernels
BOXES = ("pred_boxes", "decoder_coord_logits", "masks_queries_logits")


@pytest.fixture
def small_layers_too(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_FEWEST_INT8_CHANNELS", 8)
    monkeypatch.setattr(kernel_choice, "_FEWEST_7_BIT_PRODUCTS", 8)


@torch.no_grad()
def logits(model):
    return model(**padded_batch(model)).logits


def showing(picture, inputs):
    """A model with random weights gives nearly the same for any noise, and so needs real pictures."""
    pixels = torch.from_numpy(picture).permute(2, 0, 1)[None] / 64 - 2
    pixels = interpolate(pixels, inputs["pixel_values"].shape[2:], mode="area")
    return inputs | {"pixel_values": torch.cat([pixels, pixels.flip(3)]) * (inputs["pixel_values"] != 0)}


def share_attention_masks(leader, follower):
    """Mask2Former attends where a logit is above zero. As with a ranking of queries, rounding can tip that choice."""
    masks = []
    replayed = itertools.cycle(masks)
    first, second = (model.model.transformer_module.decoder.mask_predictor for model in (leader, follower))
    first.register_forward_hook(lambda _, __, outputs: masks.append(outputs[1].clone()))
    second.register_forward_hook(lambda _, __, outputs: (outputs[0], next(replayed).clone()))


def assert_close_to(expected, actual, for_another_picture):
    """Scores and boxes are close to the expected ones, also beside how much the picture matters to them."""
    heads = ("logits", "decoder_class_logits", "class_queries_logits", *BOXES)
    names = [name for name in heads if name in expected]
    assert len(names) >= 2
    for name in names:
        is_used = expected[name].isfinite()
        right, ours, other = (outputs[name][is_used] for outputs in (expected, actual, for_another_picture))
        assert 0 < (ours - right).norm() < 0.5 * (other - right).norm(), name
        assert name not in BOXES or (ours - right).norm() < 0.08 * right.norm()


@cases("detr", "table-transformer", "conditional", "dab", "deformable")
@torch.no_grad()
def test_the_comparison_fails_for_a_third_picture(case):
    model = stock_model(case)
    inputs = padded_batch(model)
    outputs = [model(**showing(picture, inputs)) for picture in (data.coffee(), data.astronaut(), data.rocket())]
    with pytest.raises(AssertionError, match=r"logits|pred_boxes"):
        assert_close_to(*outputs)


@cases(*tiny.DETECTORS)
@pytest.mark.parametrize(
    ("rows", "precision"),
    [("native", "int8"), pytest.param("AVX-512 VNNI", "int8", marks=pytest.mark.exhaustive), ("AVX-512 VNNI", "bf16")],
)
@pytest.mark.usefixtures("small_layers_too")
@torch.no_grad()
def test_every_family_stays_close_to_stock(use_rows, case, rows, precision):
    use_rows(rows)
    stock, optimized = model_pair(case, precision=precision)
    inputs = showing(data.coffee(), padded_batch(stock))
    if case == "mask2former":
        share_attention_masks(optimized, stock)
    with OperatorCounts() as operators, QuerySelection() as selection:
        actual = optimized(**inputs)
    with QuerySelection(selection.picks):
        expected = stock(**inputs)
    with QuerySelection(selection.picks):
        for_another_picture = stock(**showing(data.rocket(), inputs))
    assert operators.products_in(precision) > 10
    name = next(name for name in BOXES if name in expected)
    assert actual[name].dtype == torch.float32 or (case, precision) == ("mask2former", "bf16")
    assert_close_to(expected, actual, for_another_picture)
    torch.testing.assert_close(optimized.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert precision == "int8" or "AVX-512 BF16" in accel_detr.explain(optimized).kernels


@cases("deformable-two-stage", "rt-detr", "d-fine")
def test_what_places_boxes_and_samples_stays_in_float(case):
    model = accel_detr.optimize(stock_model(case), "cpu", "int8")
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    in_int8 = [name for name, layer in layers.items() if not isinstance(layer, FloatLinear)]
    assert any("decoder.layers" in name and ("fc1" in name or "mlp" in name) for name in in_int8)
    assert not [name for name in in_int8 if any(word in name for word in ("bbox", "class", "score", "offsets", "head"))]


@pytest.mark.usefixtures("small_layers_too")
def test_changed_weights_are_packed_again_and_copies_keep_the_precision():
    model = accel_detr.optimize(stock_model("detr-native"), "cpu", "int8")
    before = logits(model)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), before)
    other = stock_model("detr-native", seed=1)
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits(model), logits(accel_detr.optimize(other, "cpu", "int8")))
    model.model.encoder.layers[0].self_attn.v_proj.weight.detach().neg_()
    assert torch.equal(logits(model), logits(copy.deepcopy(model)))
    assert not torch.equal(logits(model), logits(other))


@pytest.mark.usefixtures("small_layers_too")
@torch.no_grad()
def test_a_broken_image_stays_broken_and_alone():
    model = accel_detr.optimize(stock_model("detr-native"), "cpu", "int8")
    pixels = torch.randn(3, 3, 64, 64)
    pixels[0, 0, 5, 5], pixels[1] = torch.inf, 0
    assert model(pixels).logits.isfinite().flatten(1).all(1).tolist() == [False, True, True]


@pytest.mark.usefixtures("small_layers_too")
def test_with_gradients_there_is_one_notice_and_the_float_result():
    stock, optimized = model_pair("deformable", precision="int8")
    with pytest.warns(accel_detr.Notice, match="in float and not in int8, because gradients are on") as notices:
        [assert_same_training(stock, optimized) for _ in range(2)]
    assert [notice.category for notice in notices].count(accel_detr.Notice) == 1


@pytest.mark.parametrize(
    ("backend", "dense_kernels", "reason"),
    [("reference", "1", "reference backend has no int8"), ("cpu", "0", "ACCEL_DETR_DENSE_KERNELS")],
)
def test_where_it_is_lacking_there_is_one_notice_and_the_float_result(monkeypatch, backend, dense_kernels, reason):
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", dense_kernels)
    with pytest.warns(accel_detr.Notice, match=reason) as notices:
        stock, optimized = model_pair(backend=backend, precision="int8")
    assert_same_outputs(stock, optimized)
    assert (len(notices), accel_detr.explain(optimized).precision) == (1, "fp32")


def test_a_model_that_is_opened_where_int8_is_lacking_says_so(monkeypatch):
    stored = pickle.dumps(accel_detr.optimize(stock_model(), "cpu", "int8"))
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", "0")
    with pytest.warns(accel_detr.Notice, match="int8 is off"):
        model = pickle.loads(stored)
    assert_same_outputs(stock_model(), model)
    assert accel_detr.explain(model).precision == "fp32"


@pytest.mark.parametrize("cast_first", [True, False])
@torch.no_grad()
def test_weights_of_another_type_get_one_notice_and_their_own_result(cast_first):
    stock, model = stock_model("detr-native").double(), stock_model("detr-native")
    pixels = torch.randn(1, 3, 64, 64).double()
    with pytest.warns(accel_detr.Notice, match="stored in torch.float64") as notices:
        actual = accel_detr.optimize(model.double() if cast_first else model, "cpu", "int8").double()(pixels)
    torch.testing.assert_close(actual.logits, stock(pixels).logits)
    assert len(notices) == 1


@cases("detr-native", "mask2former", exhaustive=["deformable", "rt-detr", "lw-detr", "rf-detr"])
@pytest.mark.usefixtures("small_layers_too")
@torch.no_grad()
def test_an_image_does_not_depend_on_the_others_in_a_large_batch(case, monkeypatch):
    monkeypatch.setattr("accel_detr.cpu.linear._FEWEST_CENTRED_TOKENS", 3)
    model, pixels = accel_detr.optimize(stock_model(case), "cpu", "int8"), torch.randn(4, 3, 64, 64)
    assert torch.equal(model(pixels)[0][0], model(torch.cat([pixels[:1], 3 * pixels[1:]]))[0][0])


def test_kernels_that_compute_wrongly_are_not_used(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_check_rows", kernel_choice._check_rows.__wrapped__)
    monkeypatch.setattr(packed_weights, "_input_gains", lambda weights: torch.zeros(weights.shape[-1]) + 1e-30)
    with pytest.warns(accel_detr.Notice, match="gave a wrong result"):
        accel_detr.optimize(stock_model(), "cpu", "int8")


def test_compilation_gives_way_and_training_refuses(tmp_path):
    with pytest.warns(accel_detr.Notice, match="compile is off"):
        report = accel_detr.explain(accel_detr.optimize(stock_model(), "cpu", "int8", compile=True))
    assert (report.mode, report.precision) == ("eager", "int8")
    assert "kernels       ours, for AVX" in str(report)
    with pytest.raises(accel_detr.AccelDetrError, match="for inference"):
        accel_detr.train("model", tmp_path, precision="int8")


@pytest.mark.parametrize(("flags", "expected"), [({"avx2", "avx512_fp16"}, "fp32"), ({"avx512_bf16"}, "bf16")])
def test_auto_is_the_fastest_float_and_gives_no_notice(monkeypatch, flags, expected):
    monkeypatch.setattr("accel_detr.reference.hardware.cpu_flags", lambda: frozenset(flags))
    assert accel_detr.explain(accel_detr.optimize(stock_model(), precision="auto")).precision == expected


def test_with_matrix_units_that_we_cannot_use_bf16_stays_with_onednn(use_rows, monkeypatch):
    use_rows("AVX-512 VNNI")
    monkeypatch.setattr(kernel_choice, "cpu_flags", lambda: frozenset({"amx_bf16"}))
    model = accel_detr.optimize(stock_model("detr-native"), "cpu", "bf16")
    assert "matrix units" in accel_detr.explain(model).kernels  # which also runs the kernels' self-check
    with OperatorCounts() as operators:
        logits(model)
    assert not operators.products_in("bf16")


@pytest.mark.pretrained
def test_detr_finds_the_same_objects_whatever_the_batch():
    exact, quantised = (
        accel_detr.Detector.from_pretrained("facebook/detr-resnet-50", precision=precision, size=400, threshold=0.9)
        for precision in ("fp32", "int8")
    )
    with OperatorCounts() as operators:
        expected, actual = exact(data.coffee()), quantised(data.coffee())
    assert operators.products_in("int8") > 80
    pairs = pair_up(expected, actual)
    assert len(expected) == len(actual) == len(pairs) >= 3
    assert pairs[:, 0].min() > 0.95
    quantised.batch_size = 2
    assert (quantised([255 - data.coffee(), data.coffee()])[1].boxes == actual.boxes).all()


@torch.no_grad()
def test_pooled_maps_stay_narrow_unless_a_hook_sees_them():
    model, pixels, seen = accel_detr.optimize(stock_model("detr"), "cpu", "int8"), torch.randn(1, 3, 64, 64), []
    with RecordedOps() as ops:
        model(pixels)
    assert [args[0].dtype for _, args, _ in ops.named("max_pool")] == [torch.bfloat16]
    pool = next(module for module in model.modules() if isinstance(module, torch.nn.MaxPool2d))
    pool.register_forward_hook(lambda _, args, output: seen.extend([args[0].dtype, output.dtype]))
    model(pixels)
    assert seen == [torch.float32] * 2


@pytest.mark.pretrained
@pytest.mark.skipif(not tiny.V5, reason="4.55 has no RF-DETR")
def test_a_real_vision_transformers_features_stay_close(real_data):
    model, pixels = vit_error.detector_with_dinov2(), vit_error.pixels_of(real_data / "coco/val2017")
    expected = vit_error.features(model, pixels)
    with OperatorCounts() as operators:
        actual = vit_error.features(accel_detr.optimize(model, "cpu", "int8"), pixels)
    assert operators.products_in("int8") >= 48
    has_8_bits = kernel_table.rows()[kernel_table.best("int8", 64)].input_bits == 8
    limits = (0.03, 0.065) if has_8_bits else (0.045, 0.1)
    for index, limit in zip((0, -1), limits, strict=True):
        assert (actual[index] - expected[index]).norm() < limit * expected[index].norm()


@cases("d-fine", "rf-detr", exhaustive=tiny.DETECTORS)
@torch.no_grad()
def test_amx_gives_a_model_the_results_of_vnni(use_rows, case, monkeypatch):
    monkeypatch.setattr(kernel_table, "_FEWEST_FOR_MATRIX_UNITS", 8)
    monkeypatch.setattr(kernel_choice, "_FEWEST_INT8_CHANNELS", 8)
    results = []
    for rows in ("AVX-512 VNNI", "AMX"):
        use_rows(rows)
        monkeypatch.setattr(kernel_table, "_distrusted", {(native.library(), "bf16")})  # its sums have another order
        model = accel_detr.optimize(stock_model(case), "cpu", "int8", graphs=True)
        for _ in range(3):
            outputs = model(**padded_batch(model))
        assert (accel_detr.explain(model).kernels, accel_detr.explain(model).replays) == (f"ours, for {rows}", 2)
        results.append(outputs[next(name for name in BOXES if name in outputs)])
    assert torch.equal(*results)
