"""Compiles the C++ kernels with ninja, into a cache that any number of processes can share.

A library's path is `<sources, flags and CPU>/<compiler>-<its own bytes>.so`, each part a hash. It appears by one
rename, so a killed build leaves nothing that could be loaded, and damage shows before the loader can crash on it.
"""

import ctypes
import errno
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import filelock

from accel_detr.common import kernel_cache
from accel_detr.common.kernel_cache import digest
from accel_detr.errors import KernelError
from accel_detr.reference.hardware import cpu_flags, cpu_name

SOURCES = Path(__file__).parent / "csrc"
_LOCK_SECONDS = 300
_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fno-trapping-math", "-ffp-contract=fast"]
_X86_FLAGS = ["-march=native", "-mprefer-vector-width=512"]  # NEON needs no flag


@dataclass(frozen=True)
class _Compiler:
    command: list[str]
    key: str


def load_library() -> ctypes.CDLL:
    flags = _FLAGS + (_X86_FLAGS if platform.machine() in ("x86_64", "amd64") else [])
    flags += shlex.split(os.environ.get("ACCEL_DETR_CXXFLAGS", ""))
    sources = (file.read_bytes() for file in sorted(SOURCES.iterdir()) if file.suffix in (".cpp", ".h"))
    machine = (platform.system(), platform.machine(), platform.libc_ver(), cpu_name(), sorted(cpu_flags()))
    key = digest(repr((flags, machine)).encode(), *sources)
    compiler = _find_compiler()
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


def _load_or_build(folder: Path, compiler: _Compiler | None, flags: list[str]) -> ctypes.CDLL:
    library = _find_library(folder, compiler)
    if library is None:
        kernel_cache.check_building_is_allowed()
        if compiler is None:
            wanted = f"CXX={os.environ['CXX']} does not run" if os.environ.get("CXX") else "no C++ compiler was found"
            raise KernelError(f"{wanted}; install g++ or clang++ (apt install g++), or point CXX at one")
        folder.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its holder dies.
        with filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS):
            library = _find_library(folder, compiler) or _build(folder, compiler, flags)
    return ctypes.CDLL(str(library))


def _find_library(folder: Path, compiler: _Compiler | None) -> Path | None:
    """Without a compiler, any compiler's build will do: an image can be built with one and shipped without."""
    for library in sorted(folder.glob(f"{compiler.key if compiler else '*'}-*.so")):
        if library.stem.endswith(digest(library.read_bytes())):
            return library
    return None


def _build(folder: Path, compiler: _Compiler, flags: list[str]) -> Path:
    for abandoned in folder.glob("build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
        work = Path(scratch)
        for source in SOURCES.iterdir():  # so that no path needs ninja's escaping
            if source.is_file():
                shutil.copyfile(source, work / source.name)
        command = shlex.join([*compiler.command, *flags]).replace("$", "$$")
        units = sorted(source.stem for source in work.glob("*.cpp"))
        script = [
            f"rule compile\n  command = {command} -c $in -o $out",
            f"rule link\n  command = {command} -shared $in -o $out",
            *(f"build {unit}.o: compile {unit}.cpp" for unit in units),
            "build kernels.so: link " + " ".join(f"{unit}.o" for unit in units),
        ]
        (work / "build.ninja").write_text("\n".join(script) + "\n", encoding="utf-8")
        result = subprocess.run(
            [_ninja()], cwd=work, env=os.environ | {"LC_ALL": "C"}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if result.returncode:
            lines = result.stdout.decode(errors="replace").splitlines() or ["no output"]
            for number in (errno.ENOSPC, errno.EDQUOT):
                if any(os.strerror(number) in line for line in lines):
                    raise OSError(number, os.strerror(number), str(folder))
            cause = next((line for line in lines if "error:" in line.lower()), lines[-1])
            raise KernelError(f"{compiler.command[0]} failed ({cause.strip()}); point CXX at GCC 9+ or Clang 10+")
        built = work / "kernels.so"
        return built.replace(folder / f"{compiler.key}-{digest(built.read_bytes())}.so")


def _find_compiler() -> _Compiler | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *arguments in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        path = shutil.which(name)
        if path is None:
            continue
        command = [os.path.abspath(path), *arguments]
        try:
            version = subprocess.run([*command, "--version"], capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            continue
        return _Compiler(command, digest(repr(command).encode(), version))
    return None


def _ninja() -> str:
    try:
        from ninja import BIN_DIR  # not on PATH unless the environment is activated
    except ImportError:
        BIN_DIR = None
    program = shutil.which("ninja", path=BIN_DIR or None) or shutil.which("ninja")
    if program is None:
        raise KernelError("ninja was not found; pip install ninja")
    return program
