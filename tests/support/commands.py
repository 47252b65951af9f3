"""Runs the command line in new processes."""

import subprocess
import sys

ACCEL_DETR = [sys.executable, "-m", "accel_detr"]


def torchrun(*arguments, module="accel_detr"):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
