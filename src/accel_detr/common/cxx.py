"""Compiles folders of C++ into shared libraries, with ninja. The wheel's build uses this too, without torch."""

import errno
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from accel_detr.common.kernel_cache import digest
from accel_detr.errors import KernelError


@dataclass(frozen=True)
class Compiler:
    command: list[str]
    key: str


def find_compiler() -> Compiler | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    commands = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for name, *arguments in commands:
        path = shutil.which(name)
        if path is None:
            continue
        command = [os.path.abspath(path), *arguments]
        try:
            version = subprocess.run([*command, "--version"], capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            continue
        return Compiler(command, digest(repr(command).encode(), version))
    return None


def missing_compiler() -> KernelError:
    wanted = f"CXX={os.environ['CXX']} does not run" if os.environ.get("CXX") else "no C++ compiler was found"
    return KernelError(f"{wanted}; install g++ or clang++ (apt install g++), or point CXX at one")


def contents_of(sources: Path) -> list[bytes]:
    return [file.read_bytes() for file in sorted(sources.iterdir()) if file.suffix in (".cpp", ".h")]


def build(sources: Path, work: Path, compiler: Compiler, flags: list[str]) -> Path:
    """The library, which is left in the empty folder `work`."""
    for source in sources.iterdir():  # so that no path needs ninja's escaping
        if source.is_file():
            shutil.copyfile(source, work / source.name)
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    command = quote([*compiler.command, *flags]).replace("$", "$$")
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
                raise OSError(number, os.strerror(number), str(work))
        cause = next((line for line in lines if "error:" in line.lower()), lines[-1])
        raise KernelError(f"{compiler.command[0]} failed ({cause.strip()}); point CXX at GCC 9+ or Clang 10+")
    return work / "kernels.so"


def _ninja() -> str:
    try:
        from ninja import BIN_DIR  # not on PATH unless the environment is activated
    except ImportError:
        BIN_DIR = None
    program = shutil.which("ninja", path=BIN_DIR or None) or shutil.which("ninja")
    if program is None:
        raise KernelError("ninja was not found; pip install ninja")
    return program
