"""The choice among a wheel's libraries. ci/wheel.sh tests the real ones; these only say their name."""

import ctypes
import shutil
import tempfile
from pathlib import Path

import pytest

from accel_detr.common import cxx
from accel_detr.cpu import build, prebuilt
from accel_detr.errors import KernelError
from accel_detr.reference.hardware import cpu_flags

pytestmark = pytest.mark.skipif(not (prebuilt.is_x86() and "sse2" in cpu_flags()), reason="needs Linux on x86-64")
AVX2 = "avx2 fma f16c bmi bmi2"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"


def compiled(text, path):
    with tempfile.TemporaryDirectory() as sources, tempfile.TemporaryDirectory() as work:
        Path(sources, "unit.cpp").write_text(text)
        return shutil.move(cxx.build(Path(sources), Path(work), cxx.find_compiler(), ["-fPIC"]), path)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package's libraries, as if on a CPU with these extensions, and forbids building."""
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/answer.cpp").write_text('extern "C" int answer() { return 2; }')
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    monkeypatch.setattr(prebuilt, "LIBRARIES", tmp_path / "lib")
    monkeypatch.setenv("ACCEL_DETR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ACCEL_DETR_NO_BUILD", "1")
    monkeypatch.delenv("ACCEL_DETR_CXXFLAGS", raising=False)

    def install(extensions):
        (folder := prebuilt.folder_for(build.SOURCES)).mkdir(parents=True)
        known = "".join(f'!__builtin_strcmp(name, "{name}") || ' for name in extensions.split())
        compiled(f'extern "C" int has_extension(const char* name) {{ return {known} 0; }}', folder / "probe.so")
        library = compiled('extern "C" int answer() { return 1; }', tmp_path / "any.so")
        for target in prebuilt.targets():
            shutil.copy(library, folder / f"{target.name}.so")
        return folder

    return install


@pytest.mark.parametrize(
    ("extensions", "target"),
    [
        ("", "baseline"),
        ("avx2 f16c bmi bmi2", "baseline"),  # a hypervisor has hidden FMA
        (AVX2, "avx2"),
        (f"{AVX2} avx512f", "avx2"),  # Xeon Phi
        (f"{AVX2} avxvnni", "avx-vnni"),
        (AVX512, "avx512"),
        (f"{AVX512} avx512vnni", "avx512-vnni"),
        (f"{AVX512} avxvnni avx512vnni avx512bf16", "avx512-bf16"),
    ],
)
def test_the_best_library_that_runs_is_picked(install, extensions, target):
    install(extensions)
    assert f"came with the package, built for {target} (" in build.origin_of(build.load_library())


def test_a_library_that_is_missing_or_does_not_load_gives_way_to_the_next(install):
    folder = install(f"{AVX512} avx512vnni")
    (folder / "avx512-vnni.so").unlink()
    (folder / "avx512.so").write_text("for another system")
    assert build.load_library()._name == str(folder / "avx2.so")


@pytest.mark.parametrize("change", ["source", "header", "flags", "user's flags"])
def test_a_library_of_other_source_or_flags_is_never_loaded(install, monkeypatch, change):
    install(AVX2)
    assert build.load_library().answer() == 1
    if change == "flags":
        monkeypatch.setattr(prebuilt, "FLAGS", [*prebuilt.FLAGS, "-DNEW"])
    elif change == "user's flags":
        monkeypatch.setenv("ACCEL_DETR_CXXFLAGS", "-O1")
    else:
        with (build.SOURCES / ("answer.cpp" if change == "source" else "new.h")).open("a") as file:
            file.write("\n")
    with pytest.raises(KernelError, match="not in the cache"):
        build.load_library()
    monkeypatch.delenv("ACCEL_DETR_NO_BUILD")
    assert build.load_library().answer() == 2
    assert build.origin_of(build.load_library()).startswith("built on this machine")


def test_the_probe_agrees_with_linux(tmp_path):
    probe = ctypes.CDLL(str(compiled((prebuilt.PROBE_SOURCES / "probe.cpp").read_text(), tmp_path / "probe.so")))
    in_linux = {"bmi": "bmi1", "avxvnni": "avx_vnni", "avx512vnni": "avx512_vnni", "avx512bf16": "avx512_bf16"}
    for name in {name for target in prebuilt.targets() for name in target.extensions}:
        assert f'"{name}"' in (prebuilt.PROBE_SOURCES / "probe.cpp").read_text()
        assert probe.has_extension(name.encode()) == (in_linux.get(name, name) in cpu_flags()), name
