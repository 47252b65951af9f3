"""Which half-precision types a device computes natively."""

import platform
import subprocess
from functools import cache
from pathlib import Path

import torch

_NATIVE_FLAGS = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "asimdhp"},
}
# Where there is no /proc, torch's own (private) probes stand in.
_TORCH_PROBES = {"avx512_bf16": "_is_avx512_bf16_supported", "amx_fp16": "_is_amx_fp16_supported"}


@cache
def cpu_flags() -> frozenset[str]:
    """Return the CPU's instruction-set extensions, under the names that Linux gives them."""
    try:
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, flags = line.partition(":")
            if key.strip() in ("flags", "Features"):
                return frozenset(flags.split())
    except OSError:
        pass
    return frozenset(flag for flag, probe in _TORCH_PROBES.items() if getattr(torch.cpu, probe, bool)())


@cache
def cpu_name() -> str:
    try:
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    except (OSError, subprocess.CalledProcessError):
        pass
    return platform.processor() or platform.machine()


def computes_natively(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cpu":
        # oneDNN also claims bf16 on CPUs where it only emulates the type, so ask the CPU.
        return bool(_NATIVE_FLAGS[dtype] & cpu_flags())
    if device.type == "cuda" and dtype == torch.bfloat16:
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.amp.is_autocast_available(device.type)
