import ctypes
import subprocess

import pytest

from accel_detr.cpu import build, problems, table


@pytest.mark.parametrize("struct", [problems.Convolution, problems.Heads, problems.Attention, table.KernelRow])
def test_python_and_cpp_agree_on_every_field(struct):
    name = struct.__name__
    claims = [f"offsetof({name}, {field}) == {getattr(struct, field).offset}" for field, _ in struct._fields_]
    claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
    source = '#include <cstddef>\n#include "table.cpp"\n' + "".join(f"static_assert({claim});\n" for claim in claims)
    command = [*build._find_compiler().command, "-std=c++17", "-fsyntax-only", f"-I{build.SOURCES}", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
