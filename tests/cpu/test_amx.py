"""The driver for matrix units, on a CPU that has them and on an emulation. test_int8.py and test_bf16.py run it too."""

import random

import pytest
import torch
from torch.nn import functional as F

from accel_detr.common.precision import Precision
from accel_detr.cpu import CpuBackend, functional, kernel_choice, kernel_table
from accel_detr.cpu.convolution import NativeConv
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.steps import Surroundings
from tests.support.dense import ACTIVATIONS, random_conv


@pytest.fixture(params=["native", "AMX"])
def matrix_units(request, use_rows, monkeypatch):
    use_rows(request.param)
    monkeypatch.setattr(kernel_table, "_distrusted", set())
    if kernel_table.matrix_row("int8") is None:
        assert request.param == "native"
        pytest.skip("this CPU has no AMX")


def instructions_of(conv):
    return kernel_table.rows()[conv._product._row].instructions.decode()


def random_problem(draw):
    geometry = [tuple(draw.choices(values, k=2)) for values in ([1, 1, 2, 3], [1, 1, 2, 3], [0, 1, 2], [1, 1, 2])]
    sizes = draw.choice([32, 34, 64, 96, 256]), draw.choice([32, 40, 130])
    around = Surroundings((draw.randint(0, 1), draw.randint(0, 1)), None, draw.random() < 0.5)
    shape = (draw.randint(1, 2), sizes[0], draw.choice([5, 6, 23]), draw.choice([5, 8, 37]))
    return sizes, geometry, around, shape


@pytest.mark.usefixtures("matrix_units")
@pytest.mark.parametrize("seed", range(20))
def test_int8_gives_the_bits_of_vnni(seed, threads):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes, geometry, around, shape = random_problem(draw)
    conv = random_conv(*sizes, *geometry, draw.choice(ACTIVATIONS))
    on_tiles = NativeConv(conv, "int8", around=around)
    kernel_table.distrust_matrix_row("int8")
    on_vectors = NativeConv(conv, "int8", around=around)
    assert (instructions_of(on_tiles), instructions_of(on_vectors)) == ("AMX", "AVX-512 VNNI")
    x = torch.randn(shape).to(draw.choice([torch.float32, torch.bfloat16]))
    x = x.relu() if seed % 2 else x
    residual = torch.randn(on_vectors(x).shape)
    threads(draw.choice([1, 2, 5]))
    assert torch.equal(on_tiles(x), on_vectors(x))
    assert torch.equal(on_tiles(x, residual), on_vectors(x, residual))


@pytest.mark.usefixtures("matrix_units")
@pytest.mark.parametrize("seed", range(20))
def test_bf16_gives_whole_numbers_bit_for_bit(seed, threads):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    (inputs, outputs), (kernel, *geometry), around, shape = random_problem(draw)
    if seed % 2:  # a thin layer, or one that reads an image
        inputs, outputs = draw.choice([3, 8, 16] if geometry[2][1] == 1 else [8, 16]), draw.choice([8, 21, 64])
        shape = (shape[0], inputs, *shape[2:])
    weight, bias, x = (
        torch.randint(-9, 10, sides).double() for sides in ((outputs, inputs, *kernel), (outputs,), shape)
    )
    conv = NativeConv(FoldedConv(weight, bias, *geometry, 1).to(torch.bfloat16), "bf16", around=around)
    assert instructions_of(conv) == "AMX"
    threads(draw.choice([1, 2, 5]))
    below, right = around.extra_padding
    assert torch.equal(conv(x.bfloat16()).double(), F.conv2d(F.pad(x, (0, right, 0, below)), weight, bias, *geometry))


@pytest.mark.usefixtures("matrix_units")
@pytest.mark.parametrize("number_format", ["int8", "bf16"])
def test_several_bands_and_groups_and_a_nan_that_stays_in_its_lines(number_format, threads):
    conv = NativeConv(random_conv(224, 288), number_format)
    x = torch.randn(1, 224, 14, 9).bfloat16()
    threads(1)
    clean = conv(x)
    x[0, 223, 6, 8] = torch.nan
    threads(5)
    spoilt = conv(x)
    assert spoilt[:, :, 5:8, 7:].isnan().all()
    assert torch.equal(spoilt[:, :, :5], clean[:, :, :5])
    assert torch.equal(spoilt[:, :, 8:], clean[:, :, 8:])


@pytest.mark.usefixtures("matrix_units")
def test_attention_reads_nothing_that_an_earlier_call_left():
    query, key, value = torch.randn(3, 1, 2, 75, 34).bfloat16()
    clean = functional.attention(query, key, value, None, 0.2)
    functional.attention(*torch.full((3, 1, 2, 96, 64), torch.nan).bfloat16(), None, 0.2)
    assert torch.equal(functional.attention(query, key, value, None, 0.2), clean)
    assert clean.isfinite().all()


@pytest.mark.usefixtures("matrix_units")
def test_which_layers_take_the_matrix_units():
    def instructions(conv):
        conv = FoldedConv(**vars(conv.to(torch.bfloat16)) | {"precision": Precision.BF16})
        return instructions_of(kernel_choice.fuse(conv, Surroundings()))

    assert {instructions(random_conv(*sizes)) for sizes in ((64, 64), (16, 8), (3, 64, (7, 7)))} == {"AMX"}
    assert instructions_of(NativeConv(random_conv(16, 64), "int8")) == "AVX-512 VNNI"
    assert CpuBackend().kernels_for(Precision.INT8) == "ours, for AMX"


def test_without_permission_vectors_take_int8_and_onednn_takes_bf16(use_rows, monkeypatch):
    use_rows("AVX-512 VNNI")
    monkeypatch.setattr(kernel_choice, "cpu_flags", lambda: frozenset({"amx_bf16"}))
    assert CpuBackend().kernels_for(Precision.INT8) == "ours, for AVX-512 VNNI"
    assert CpuBackend().kernels_for(Precision.BF16).startswith("oneDNN's and torch's, because ours cannot use")


@pytest.mark.usefixtures("matrix_units")
def test_a_wrong_result_of_the_matrix_units_costs_only_them(monkeypatch):
    call = NativeConv.__call__
    monkeypatch.setattr(NativeConv, "__call__", lambda conv, x: call(conv, x) * (1 + (instructions_of(conv) == "AMX")))
    monkeypatch.setattr(kernel_choice, "_check_rows", kernel_choice._check_rows.__wrapped__)
    assert CpuBackend().kernels_for(Precision.INT8) == "ours, for AVX-512 VNNI"
