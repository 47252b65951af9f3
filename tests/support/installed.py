"""Runs `detect` from an installed wheel, and sees that its kernels did the work, on torch's threads.

python -m tests.support.installed MODEL PHOTO
"""

import shutil
import sys
from pathlib import Path

import accel_detr
from accel_detr.cli.main import main
from accel_detr.cpu import build, native, prebuilt
from tests.support.ops import RecordedOps

if __name__ == "__main__":
    package = Path(accel_detr.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert (package / "py.typed").is_file()
    assert not any(map(shutil.which, ["cc", "c++", "g++", "clang++"]))
    carried = {library.stem for library in prebuilt.folder_for(build.SOURCES).iterdir()}
    assert carried == {"probe", *(target.name for target in prebuilt.targets())}, carried
    assert not list(package.parent.glob("accel_detr.libs/*")), "auditwheel had to bring a library along"

    with RecordedOps() as ops:
        assert main(["detect", sys.argv[2], "--model", sys.argv[1]]) == 0
    ran = {function.name().partition("::")[2] for function, *_ in ops.named("accel_detr_cpu")}
    assert {"convolve", "convolve_winograd", "attention", "linear"} <= ran, ran
    assert Path(native.library()._name).is_relative_to(package)
    assert native.threads().fork_join
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert [Path(path).parts[-3] for path in mapped if "libgomp" in path] == ["torch"], mapped
