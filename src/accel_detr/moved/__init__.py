"""Keeps the import paths of the first release working, for programs and for the pickles that hold them."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PREFIX = "accel_detr."


def _together(old: str, new: str, names: str) -> dict[str, list[str]]:
    return {old + name: [new + name] for name in names.split()}


#: A module's old path -> the modules that hold its names now.
MOVED = {
    **_together("", "common.", "autocast kernel_cache locks tensors"),
    **_together("", "engine.", "fingerprint graphs"),
    **_together("data.", "data.labels.", "class_names coco"),
    **_together("models.", "bench.", "stock synthetic"),
    **_together("models.", "checkpoints.", "class_head loading preprocessing readout"),
    **_together("models.", "engine.", "fusion override replay"),
    **_together("models.", "models.compat.", "transformers4 unpatched"),
    **_together(
        "models.", "models.layers.", "attention backbone deformable encoder_layer geometry perceiver positions"
    ),
    **_together("models.fusion.", "engine.fusion.", "layers patterns plan region trace"),
    "cli.text": ["common.text"],
    "doctor": ["cli.diagnosis"],
    "library": ["common.library", "moved.retired"],
    "models.dense": ["engine.dense", "models.layers.dense", "moved.retired"],
    "models.islands": ["engine.islands", "models.rewrite", "moved.retired"],
    "models.precision": ["engine.float32"],
    "models.runtime": ["engine.runtime", "moved.retired"],
    "report": ["engine.report", "models.description"],
    "weight_cache": ["engine.weight_cache", "engine.gate"],
}


class _Importer:
    """A module that moved whole is the same object under both paths. One that was split gets its parts' names."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        has_moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(name, self) if has_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        parts = [import_module(_PREFIX + path) for path in MOVED[module.__name__.removeprefix(_PREFIX)]]
        if len(parts) == 1:
            sys.modules[module.__name__] = parts[0]
        for part in reversed(parts):
            vars(module).update({name: value for name, value in vars(part).items() if not name.startswith("__")})


def attributes_of(package: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for a package that lost modules, which importing others used to make its attributes."""

    def find(name: str) -> ModuleType:
        if f"{package}.{name}".removeprefix(_PREFIX) not in MOVED:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return find


sys.meta_path.insert(0, _Importer())
