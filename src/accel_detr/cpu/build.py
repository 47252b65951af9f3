"""Finds the C++ kernels in the wheel, or else compiles them into a cache that any number of processes can share.

A cached library's path is `<sources, flags and CPU>/<compiler>-<its own bytes>.so`, each part a hash. It appears by one
rename, so a killed build leaves nothing that could be loaded, and damage shows before the loader can crash on it.
"""

import ctypes
import os
import platform
import shlex
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock

from accel_detr.common import cxx, kernel_cache
from accel_detr.common.cxx import Compiler
from accel_detr.common.kernel_cache import digest
from accel_detr.cpu import prebuilt
from accel_detr.errors import KernelError
from accel_detr.reference.hardware import cpu_flags, cpu_name

SOURCES = Path(__file__).parent / "csrc"
_LOCK_SECONDS = 300
_X86_FLAGS = ["-march=native", "-mprefer-vector-width=512"]  # NEON needs no flag


def load_library() -> ctypes.CDLL:
    extra = shlex.split(os.environ.get("ACCEL_DETR_CXXFLAGS", ""))
    if not extra:
        for library in prebuilt.runnable(SOURCES):
            with suppress(OSError):  # it was built for a newer C++ runtime than this system has
                return ctypes.CDLL(str(library))
    return _built_here(prebuilt.FLAGS + (_X86_FLAGS if prebuilt.is_x86() else []) + extra)


def origin_of(library: ctypes.CDLL) -> str:
    path = Path(library._name)
    if path.is_relative_to(prebuilt.LIBRARIES):
        return f"came with the package, built for {path.stem} ({path})"
    return f"built on this machine ({path})"


def _built_here(flags: list[str]) -> ctypes.CDLL:
    machine = (platform.system(), platform.machine(), platform.libc_ver(), cpu_name(), sorted(cpu_flags()))
    key = digest(repr((flags, machine)).encode(), *cxx.contents_of(SOURCES))
    compiler = cxx.find_compiler()
    try:
        return _load_or_build(kernel_cache.root() / key, compiler, flags)
    except KernelError:
        raise
    except (OSError, RuntimeError):  # the cache is read-only, full or mounted noexec, or there is no home
        pass
    try:
        with tempfile.TemporaryDirectory(prefix="accel_detr-", ignore_cleanup_errors=True) as scratch:
            return _load_or_build(Path(scratch), compiler, flags)
    except OSError as error:
        raise KernelError(
            f"there is nowhere to build it ({error}); set ACCEL_DETR_CACHE to a writable folder"
        ) from error


def _load_or_build(folder: Path, compiler: Compiler | None, flags: list[str]) -> ctypes.CDLL:
    library = _find_library(folder, compiler)
    if library is None:
        kernel_cache.check_building_is_allowed()
        if compiler is None:
            raise cxx.missing_compiler()
        folder.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its holder dies.
        with filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS):
            library = _find_library(folder, compiler) or _build(folder, compiler, flags)
    return ctypes.CDLL(str(library))


def _find_library(folder: Path, compiler: Compiler | None) -> Path | None:
    """Return an intact cached library that this compiler built, or None.

    Without a compiler, any compiler's build will do: an image can be built with one and shipped without.
    """
    for library in sorted(folder.glob(f"{compiler.key if compiler else '*'}-*.so")):
        if library.stem.endswith(digest(library.read_bytes())):
            return library
    return None


def _build(folder: Path, compiler: Compiler, flags: list[str]) -> Path:
    for abandoned in folder.glob("build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
        built = cxx.build(SOURCES, Path(scratch), compiler, flags)
        return built.replace(folder / f"{compiler.key}-{digest(built.read_bytes())}.so")
