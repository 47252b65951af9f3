"""The kernel libraries that a wheel carries: one for each instruction set, and the choice among them.

They lie in `lib/<digest of sources and flags>/<target>.so`, so one that was built from other source is never found.
The wheel's build runs this file by its path, so it imports neither torch nor the rest of this folder.
"""

import ctypes
import os
import platform
from pathlib import Path
from typing import NamedTuple

from accel_detr.common.cxx import contents_of
from accel_detr.common.kernel_cache import digest

LIBRARIES = Path(__file__).parent / "lib"
PROBE_SOURCES = Path(__file__).parent / "probe"
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fno-trapping-math", "-ffp-contract=fast"]


class Target(NamedTuple):
    name: str
    #: Spelt as the compiler's -m flags and probe.cpp spell them.
    extensions: list[str]
    tuning: list[str]

    def flags(self) -> list[str]:
        return [*FLAGS, *self.tuning, *(f"-m{extension}" for extension in self.extensions)]


_AVX2 = ["avx2", "fma", "f16c", "bmi", "bmi2"]
_AVX512 = [*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
_NARROW = ["-march=x86-64", "-mtune=skylake"]
_WIDE = ["-march=x86-64", "-mtune=skylake-avx512", "-mprefer-vector-width=512"]
_X86_TARGETS = [
    Target("avx512-bf16", [*_AVX512, "avx512vnni", "avx512bf16"], _WIDE),
    Target("avx512-vnni", [*_AVX512, "avx512vnni"], _WIDE),
    Target("avx512", _AVX512, _WIDE),
    Target("avx-vnni", [*_AVX2, "avxvnni"], _NARROW),
    Target("avx2", _AVX2, _NARROW),
    Target("baseline", [], ["-march=x86-64"]),
]


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def targets() -> list[Target]:
    """Return the instruction sets to build for, best first.

    The last runs on every CPU of this architecture; on ARM, that includes NEON.
    """
    return _X86_TARGETS if is_x86() else [Target("baseline", [], [])]


def folder_for(sources: Path) -> Path:
    flags = repr([target.flags() for target in targets()]).encode()
    return LIBRARIES / digest(flags, *contents_of(sources), *contents_of(PROBE_SOURCES))


def runnable(sources: Path) -> list[Path]:
    """Return the libraries for these sources that this CPU can run, best first."""
    folder = folder_for(sources)
    try:
        has = ctypes.CDLL(os.fspath(folder / "probe.so")).has_extension
    except OSError:  # a checkout, or an installation without a compiler
        return []
    fitting = (target for target in targets() if all(has(name.encode()) for name in target.extensions))
    libraries = (folder / f"{target.name}.so" for target in fitting)
    return [library for library in libraries if library.is_file()]
