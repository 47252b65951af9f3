"""Opens pickled models. A pickle holds the stock modules and the model's settings, and is optimized again here.

Pickles name `blank_module` by this path, so it must stay. All else that they hold of ours is plain data.
"""

from dataclasses import fields
from typing import Any, ClassVar

from torch import nn

from accel_detr import api, registry
from accel_detr.engine.overrides import Override, subclass_with
from accel_detr.engine.runtime import Options
from accel_detr.errors import BackendUnavailableError


def blank_module(stock: Any, is_root: bool, overrides: tuple[Any, ...] = ()) -> nn.Module:
    """Return an instance that waits for its state. Only a copy in the same process brings its overrides."""
    if not overrides:
        overrides = (_OpeningRoot if is_root else _Opening,)
    return object.__new__(subclass_with(overrides, stock))


def upgrade(runtime: Any) -> dict[str, Any]:
    """Return the settings as today's pickles hold them. Those of 0.1.0 and before hold the whole runtime."""
    if isinstance(runtime, dict):
        return runtime
    state = vars(runtime)
    graphs = None if state["graphs"] else False
    return {
        "backend": state["backend"].name,
        "is_strict": state["backend"].strict,
        "precision": str(state["precision"]),
        "graphs": True if state.get("records_steps") else graphs,
        "compile": state["compile"],
    }


class _Opening(Override):
    """Turns into a stock module when its state arrives."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {name: value for name, value in state.items() if name != "_runtime"}
        if "_model_config" in state:  # an attention layer has a config of its own
            state["config"] = state.pop("_model_config")
        stock = self._stock_class
        self.__class__ = stock  # type: ignore[assignment]
        stock.__setstate__(self, state)


class _OpeningRoot(_Opening):
    """Optimizes the model. Its state arrives last, since all its modules are part of it."""

    is_root: ClassVar[bool] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = upgrade(state["_runtime"])
        super().__setstate__(state)
        options = Options(**{field.name: settings[field.name] for field in fields(Options)})
        api.optimize_with(self, _selection_for(self, settings), options)


def _selection_for(model: nn.Module, settings: dict[str, Any]) -> registry.Selection:
    """Return the stored backend if it can run where the weights are, and else the best that can."""
    device = next(model.parameters()).device
    try:
        backend = registry.select(settings["backend"], device).backend
    except BackendUnavailableError:
        return registry.for_tensors(device)
    if backend.device_for(device).type != device.type:
        return registry.for_tensors(device)
    backend.strict = settings["is_strict"]
    return registry.Selection(backend, "as it was pickled")
