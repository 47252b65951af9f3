"""Holds each of an installed wheel's kernel libraries that this CPU can run to torch in float64.

python -m tests.support.shipped [THE TARGET THAT MUST BE PICKED]
"""

import ctypes
import os
import sys

from accel_detr.cpu import build, native, prebuilt
from tests.support import dense
from tests.support.deformable import assert_solved, kernel, random_problem

if __name__ == "__main__":
    os.environ["ACCEL_DETR_DENSE_KERNELS"] = "1"
    paths = prebuilt.runnable(build.SOURCES)
    assert native.library()._name == str(paths[0])
    assert sys.argv[1:] in ([], [paths[0].stem]), paths
    for path in paths[: 1 if sys.argv[1:] else None]:
        library = ctypes.CDLL(str(path))
        native.library = lambda library=library: library
        for seed in range(1 if sys.argv[1:] else 6):  # an emulator is slow
            case = random_problem(seed)
            assert_solved(case.solve(kernel), case.exact())
            for check in dense.CHECKS:
                dense.run_check(check, seed)
        print(f"The kernels for {path.stem} are right.")
