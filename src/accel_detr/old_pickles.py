"""Lets pickles of 0.1.0 and before find the private classes that they name. `pickles.py` then puts those aside."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: The modules that those pickles name, and that are gone. Add one here when you move it.
RETIRED_MODULES = frozenset(
    f"accel_detr.{path}"
    for path in (
        "data",
        "engine.dense",
        "engine.float32",
        "engine.islands",
        "engine.override",
        "losses.proposing",
        "models.attention",
        "models.backbone",
        "models.deformable",
        "models.dense",
        "models.encoder_layer",
        "models.fusion",
        "models.fusion.region",
        "models.geometry",
        "models.islands",
        "models.layers.dense",
        "models.override",
        "models.perceiver",
        "models.positions",
        "models.precision",
        "models.runtime",
        "models.transformers4",
        "weight_cache",
    )
)

#: Those whose classes a pickled `Detector` goes on using, each with its new path.
MOVED_MODULES = {
    "accel_detr.data.resizing": "accel_detr.media.resizing",
    "accel_detr.models.preprocessing": "accel_detr.checkpoints.preprocessing",
    "accel_detr.models.readout": "accel_detr.checkpoints.readout",
}


def _blank(overrides: tuple[type, ...], stock: type) -> Any:
    from accel_detr.pickles import blank_module

    return blank_module(stock, is_root=overrides[0].__name__ == "Root")


def _placeholder(name: str) -> Any:
    """Return what stands in for a class: it holds a state, and does nothing."""
    if name == "_blank":
        return _blank
    if not name[0].isupper():
        raise AttributeError(name)
    return type(name, (), {})


class _RetiredModules:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in RETIRED_MODULES and name not in MOVED_MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED_MODULES:
            vars(module)["__getattr__"] = partial(getattr, import_module(MOVED_MODULES[module.__name__]))
        else:
            vars(module)["__getattr__"] = _placeholder


def install() -> None:
    sys.meta_path.append(_RetiredModules())  # last, so that it is asked only for modules that do not exist
