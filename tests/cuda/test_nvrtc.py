"""The real compiler, which needs no GPU."""

import ctypes
import re

import pytest
import torch

from accel_detr.cuda import assignment, deformable, images, launching, layers, nvrtc, products, selection, windows
from accel_detr.errors import KernelError
from tests.cuda.test_products import KINDS

pytest.importorskip("cuda.bindings.nvrtc")
WINDOWS = [(torch.float16, 1, "Mean"), (torch.float16, 5, "Weighted"), (torch.float32, 7, "Weighted")]
KERNELS = {
    kernel.variant: kernel
    for kernel in (
        *(deformable.kernel_for(dtype, channels) for dtype in deformable.VALUE_TYPES for channels in range(300)),
        *(assignment.kernel_for(dtype) for dtype in (torch.float16, torch.float32, torch.float64)),
        *map(layers.kernel_for, (256, 1024)),
        selection.KERNEL,
        images.program_for(torch.float32, torch.float16).kernel,
        *(windows.program_for(dtype, *rest).kernel for dtype, *rest in WINDOWS),
    )
}
SOLVER = assignment.kernel_for(torch.float32).variant
HALF = deformable.kernel_for(torch.float16, 32).variant


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCEL_DETR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
@pytest.mark.parametrize("variant", KERNELS, ids=str)
@pytest.mark.parametrize(
    "architecture", [75, 90, *(pytest.param(sm, marks=pytest.mark.exhaustive) for sm in (80, 120))]
)
def test_every_variant_compiles_without_spills(variant, architecture):
    assert_compiles_without_spills(KERNELS[variant], architecture)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile", [pytest.param(tile, marks=[pytest.mark.exhaustive] * (0 < i < 4)) for i, tile in enumerate(products.TILES)]
)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_product_compiles_without_spills(kind, tile):
    if products.can_run(kind, tile):
        for architecture in (75, 90) if kind == KINDS["fp16"] and not tile.in_groups else (90,):
            assert_compiles_without_spills(products.program_for(kind, tile).kernel, architecture)


def assert_compiles_without_spills(kernel, architecture):
    variant = kernel.variant
    image, log = nvrtc.compile_variant(variant, nvrtc.target_for(architecture), "--ptxas-options=-v", "--no-cache")
    assert image.startswith(b"\x7fELF")
    assert "warning" not in log
    assert "Performance Loss" not in log  # products in groups that would wait for each other
    frames = re.findall(r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
    assert sorted(frames) == sorted((name, "0", "0", "0") for name in kernel.entry_points)


def ptx(variant, architecture=90):
    return nvrtc.compile_variant(variant, f"compute_{architecture}").image.decode()


def test_loads_are_16_bytes_and_atomics_are_vectors_from_sm_90():
    assert re.search(r"ld\.global\.nc\.v4\.[ub]32", ptx(HALF))
    vector_atomic = r"(atom|red)\S*\.v4\.f32"
    assert re.search(vector_atomic, ptx(HALF, 90))
    assert not re.search(vector_atomic, ptx(HALF, 80))


STRUCTS = {deformable.Problem: HALF, assignment.Problems: SOLVER}
STRUCTS |= {
    layers.Norm: layers.kernel_for(256).variant,
    selection.Selection: selection.KERNEL.variant,
    launching.Convolution: windows.epilogue_for(torch.float16).kernel.variant,
}


@pytest.mark.parametrize("struct", STRUCTS)
def test_python_lays_the_argument_out_as_nvrtc_does(struct, tmp_path, monkeypatch):
    variant = STRUCTS[struct]
    for file in nvrtc.SOURCES.glob("*.cu*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    name = struct.__name__
    probes = [f"(char*)&p->{field} - (char*)p" for field, _ in struct._fields_] + [f"sizeof({name})"]
    stores = "".join(f"out[0] = {probe};" for probe in probes)
    with (tmp_path / variant.source).open("a") as source:
        source.write(f'extern "C" __global__ void layout({name}* p, volatile int* out) {{ {stores} }}')
    monkeypatch.setattr(nvrtc, "SOURCES", tmp_path)
    body = ptx(variant).partition(".entry layout")[2]
    registers = dict(re.findall(r"mov\.[ub]32\s+(%r\d+), (\d+);", body))
    offsets = [int(registers.get(stored, stored)) for stored in re.findall(r"st\.volatile\S+\s+\[\S+\], (\S+);", body)]
    assert offsets == [*(getattr(struct, field).offset for field, _ in struct._fields_), ctypes.sizeof(struct)]


@pytest.mark.usefixtures("cache")
def test_a_gpu_that_is_too_new_gets_ptx_and_one_too_old_an_error():
    image = nvrtc.image_for(SOLVER, 990)
    assert b".entry solve" in image
    assert image.endswith(b"\0")
    with pytest.raises(KernelError, match=r"sm_61, and the kernels need sm_7[05] or newer$"):
        nvrtc.image_for(SOLVER, 61)


@pytest.mark.usefixtures("cache")
def test_a_v100_needs_a_compiler_of_cuda_12():
    if nvrtc._call("nvrtcVersion")[0] < 13:
        assert nvrtc.image_for(HALF, 70).startswith(b"\x7fELF")
    else:
        with pytest.raises(KernelError, match="sm_70, and the kernels need sm_75 or newer; a torch built for CUDA 12"):
            nvrtc.image_for(HALF, 70)


def test_the_cache_is_used_and_repaired(cache, monkeypatch):
    image = nvrtc.image_for(SOLVER, 80)
    (file,) = (cache / "cuda").iterdir()
    with monkeypatch.context() as patch:
        patch.setenv("ACCEL_DETR_NO_BUILD", "1")
        assert nvrtc.image_for(SOLVER, 80) == image
        with pytest.raises(KernelError, match="ACCEL_DETR_NO_BUILD"):
            nvrtc.image_for(SOLVER, 90)
    file.write_bytes(image[:100])
    assert nvrtc.image_for(SOLVER, 80) == image == file.read_bytes()


def test_it_compiles_with_no_cache_and_no_tools(cache, monkeypatch):
    cache.write_text("not a folder")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    assert nvrtc.image_for(SOLVER, 86).startswith(b"\x7fELF")


def test_a_compile_error_is_one_line():
    with pytest.raises(KernelError, match=r"^NVRTC cannot compile it for sm_90 \(.*nonsense.*\); reinstall"):
        nvrtc.compile_variant(SOLVER._replace(macros=("COST=nonsense",)), "sm_90")
