"""Looks at the installation and the machine, and says what will and will not work."""

import importlib
import platform
from dataclasses import dataclass, field
from importlib import metadata

import torch

import accel_detr
from accel_detr import registry
from accel_detr.backend import Backend, precision_problem
from accel_detr.common.cores import cpu_quota, limit_torch_threads
from accel_detr.common.precision import Precision
from accel_detr.errors import BackendUnavailableError, one_line
from accel_detr.reference.hardware import computes_natively, cpu_name

#: Package -> the fix if it does not import.
_REQUIRED = {
    "torchvision": "install the torchvision release that was built for this torch",
    "timm": "pip install timm, and repair torchvision first if it is broken",
    "transformers": "pip install 'transformers>=4.55,<6'",
}


@dataclass(frozen=True)
class BackendHealth:
    usable: bool
    #: Why it cannot run, or else which fast paths it lacks; each with its fix.
    remarks: list[str]


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    devices: dict[str, str]
    backends: dict[str, BackendHealth]
    automatic_choice: str | None
    problems: list[str]
    #: Precision -> what it means on the backend that `auto` picks.
    precisions: dict[str, str] = field(default_factory=dict)
    #: Backend -> where its kernels came from.
    kernels: dict[str, str] = field(default_factory=dict)


def diagnose() -> Diagnosis:
    limit_torch_threads()
    versions = {"accel-detr": accel_detr.__version__, "python": platform.python_version(), "torch": torch.__version__}
    problems = []
    for package, fix in _REQUIRED.items():
        try:
            importlib.import_module(package)
            versions[package] = metadata.version(package)
        except Exception as error:  # a torchvision built for another torch raises RuntimeError
            problems.append(f"{package} does not import ({one_line(error)}): {fix}.")

    backends, kernels = {}, {}
    for candidate in registry.candidates():
        if candidate.backend is None or candidate.unavailable_reasons:
            backends[candidate.name] = BackendHealth(False, candidate.unavailable_reasons)
        else:
            problem = candidate.backend.build_kernels(candidate.backend.device_for(torch.device("cpu")), every=True)
            remarks = [*candidate.backend.limitations(), *filter(None, [problem])]
            backends[candidate.name] = BackendHealth(True, remarks)
            if origin := candidate.backend.kernels_origin():
                kernels[candidate.name] = origin

    try:
        selection = registry.select("auto", torch.device("cpu"))
        choice = f"{selection.backend.name} ({selection.reason})"
        precisions = _precisions(selection.backend)
    except BackendUnavailableError as error:
        choice, precisions = None, {}
        problems.append(str(error))
    return Diagnosis(versions, _devices(), backends, choice, problems, precisions, kernels)


def _precisions(backend: Backend) -> dict[str, str]:
    device, rows = backend.device_for(torch.device("cpu")), {}
    for precision in Precision:
        problem, kernels = precision_problem(backend, precision, device), backend.kernels_for(precision)
        if problem:
            rows[str(precision)] = f"not usable: {problem}"
        elif kernels:
            rows[str(precision)] = f"usable; kernels: {kernels}"
        else:
            rows[str(precision)] = "usable"
    return rows | {"auto": str(backend.fastest_float(device))}


def _devices() -> dict[str, str]:
    types = {"bf16": torch.bfloat16, "fp16": torch.float16}
    native = [name for name, dtype in types.items() if computes_natively(torch.device("cpu"), dtype)]
    threads = f"{torch.get_num_threads()} threads"
    quota = cpu_quota()
    if quota is not None:
        threads += f" (the CPU quota is {quota:g} cores)"
    devices = {
        "cpu": f"{cpu_name()}, {threads}, {torch.backends.cpu.get_cpu_capability()}, "
        f"hardware for {', '.join(['fp32', *native])}"
    }
    if torch.cuda.is_available():
        devices |= {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    if hasattr(torch, "hpu") and torch.hpu.is_available():
        devices["hpu"] = f"{torch.hpu.device_count()} Gaudi devices"
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    return devices
