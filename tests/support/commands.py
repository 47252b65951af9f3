"""Runs the command line in new processes, and under the limits that users meet."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys

ACCEL_DETR = [sys.executable, "-m", "accel_detr"]


def with_last_values(words):
    """The command without the earlier uses of a flag, so that a test can vary what its fixture passes."""
    starts = [place for place, word in enumerate(words) if word == "-o" or word.startswith("--")]
    kept = words[: starts[0]] if starts else words
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        if words[start] not in words[end:]:
            kept += words[start:end]
        elif words[start] != "--classes":
            kept += words[start + 2 : end]  # sources that follow its one value
    return kept


def torchrun(*arguments, module="accel_detr"):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@contextlib.contextmanager
def without_privileges():
    """Permissions hold for root too, on this thread and those that it starts."""
    if os.geteuid():
        yield
        return
    libc, header, held = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, held) == 0
    assert libc.capset(header, (ctypes.c_uint32 * 6)(held[0] & ~0b110, *held[1:])) == 0  # the two that override modes
    try:
        yield
    finally:
        libc.capset(header, held)


@contextlib.contextmanager
def files_limited_to(size):
    """As on a disk that fills."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
