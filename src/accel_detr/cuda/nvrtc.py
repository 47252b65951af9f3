"""Compiles csrc/ with NVRTC, which torch's CUDA wheels install, and keeps the results on disk."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel_detr.common import kernel_cache
from accel_detr.errors import KernelError, one_line

SOURCES = Path(__file__).parent / "csrc"
OLDEST_ARCHITECTURE = 70


class Variant(NamedTuple):
    """A source file and its macros."""

    source: str
    macros: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.source} ({', '.join(self.macros)})"


class Compiled(NamedTuple):
    image: bytes
    log: str


def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        if nvrtc.nvrtcVersion()[0]:  # this loads the library
            raise RuntimeError("it reports no version")
    except Exception as error:  # each release has another error for a missing library
        major = (torch.version.cuda or "12").split(".")[0]
        raise KernelError(f"NVRTC does not load ({one_line(error)}); pip install 'cuda-bindings=={major}.*'") from error
    return nvrtc


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        raise KernelError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _fetch(what: str, program: Any) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def target_for(architecture: int) -> str:
    """Return NVRTC's target: machine code for the GPU, or PTX for the driver if the GPU is newer than NVRTC."""
    supported = [number for number in _call("nvrtcGetSupportedArchs") if number >= OLDEST_ARCHITECTURE]
    known = [number for number in supported if number <= architecture]
    if not known:
        fix = "; a torch built for CUDA 12.6 has a compiler for it" if architecture >= OLDEST_ARCHITECTURE else ""
        raise KernelError(f"this GPU is sm_{architecture}, and the kernels need sm_{min(supported)} or newer{fix}")
    if architecture == 90 and architecture in known:
        return "sm_90a"  # which adds the instructions that only this generation has
    return f"sm_{architecture}" if architecture in known else f"compute_{max(known)}"


def compile_variant(variant: Variant, target: str, *more_options: str) -> Compiled:
    headers = sorted(SOURCES.glob("*.cuh"))
    program = _call(
        "nvrtcCreateProgram",
        (SOURCES / variant.source).read_bytes(),
        variant.source.encode(),
        len(headers),
        [header.read_bytes() for header in headers],
        [header.name.encode() for header in headers],
    )
    try:
        options = [f"--gpu-architecture={target}", "--std=c++17", *(f"-D{m}" for m in variant.macros), *more_options]
        (status,) = _api().nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if status:
            cause = next((line for line in log.splitlines() if "error" in line), status.name)
            raise KernelError(
                f"NVRTC cannot compile it for {target} ({cause.strip()}); reinstall torch's CUDA packages"
            )
        return Compiled(_fetch("CUBIN" if target.startswith("sm_") else "PTX", program), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def image_for(variant: Variant, architecture: int) -> bytes:
    """Return the compiled variant, from the cache if it is there and intact.

    Processes that race each compile, and rename equal files into place.
    """
    target = target_for(architecture)
    sources = (file.read_bytes() for file in sorted(SOURCES.glob("*.cu*")))
    key = kernel_cache.digest(repr((variant, target, _call("nvrtcVersion"))).encode(), *sources)
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: there is no home
        for file in (kernel_cache.root() / "cuda").glob(f"{key}-*.bin"):
            image = file.read_bytes()
            if file.stem.endswith(kernel_cache.digest(image)):
                return image
    kernel_cache.check_building_is_allowed()
    image = compile_variant(variant, target).image
    with contextlib.suppress(OSError, RuntimeError):  # without a cache, each process spends a second
        folder = kernel_cache.root() / "cuda"
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "image").write_bytes(image)
            os.replace(Path(scratch, "image"), folder / f"{key}-{kernel_cache.digest(image)}.bin")
    return image
