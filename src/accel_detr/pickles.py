"""Opens pickled models. A pickle holds the stock modules and the model's settings, and is optimized again here.

Pickles name `blank_module` by this path, so it must stay. All else that they hold of ours is plain data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from torch import nn

from accel_detr import api, registry
from accel_detr.engine.overrides import Override, subclass_with
from accel_detr.engine.runtime import Options
from accel_detr.errors import BackendUnavailableError

#: Where a module without a state notes the models that wait for it.
_WAITING = "_waiting_models"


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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A wrapper around the module's forward finds this one as it is unpickled, and needs the final one.
        return type(self).forward(self, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        runtime = state.pop("_runtime", None)
        if "_model_config" in state:  # an attention layer has a config of its own
            state["config"] = state.pop("_model_config")
        waiting, is_root, stock = vars(self).pop(_WAITING, []), self.is_root, self._stock_class
        self.__class__ = stock  # type: ignore[assignment]
        stock.__setstate__(self, state)

        if runtime is not None:
            _modules_of(runtime).add(self)
        if is_root:
            waiting.insert(0, (self, runtime))
        for model, its_runtime in waiting:
            _optimize_when_whole(model, its_runtime)


class _OpeningRoot(_Opening):
    """Optimizes the model once all its modules have their states."""

    is_root = True
    shows_stock_signature = True


def _modules_of(runtime: Any) -> set[nn.Module]:
    """Return the modules that have been opened with this stored runtime, which they all share."""
    return (runtime if isinstance(runtime, dict) else vars(runtime)).setdefault("opened modules", set())


def _optimize_when_whole(model: nn.Module, runtime: Any) -> None:
    """Optimize the model now or, if the pickle has reached it through one of its parts, when that part is whole."""
    blank = _blank_part(model)
    if blank is not None:
        if not isinstance(blank, _Opening):
            blank.__class__ = subclass_with((_Opening,), blank.__class__)  # type: ignore[arg-type]
        vars(blank).setdefault(_WAITING, []).append((model, runtime))
        return
    settings = upgrade(runtime)
    options = Options(**{field.name: settings[field.name] for field in fields(Options)})
    with _without_later_additions(model, _modules_of(runtime)):
        api.optimize_with(model, _selection_for(model, settings), options)


def _blank_part(model: nn.Module) -> nn.Module | None:
    # Each module is yielded before its children are looked for.
    return next((module for module in model.modules() if "_modules" not in vars(module)), None)


@contextmanager
def _without_later_additions(model: nn.Module, own: set[nn.Module]) -> Iterator[None]:
    """Hide what came after `optimize`: a wrapper around the forward, and other models inside, such as a teacher."""
    hidden: list[tuple[dict[str, Any], str, Any]] = []
    for parent in model.modules():
        for name, child in parent._modules.items():
            if child is not None and hasattr(child, "save_pretrained") and own.isdisjoint(child.modules()):
                hidden.append((parent._modules, name, child))
                parent._modules[name] = None
    if "forward" in vars(model):
        hidden.append((vars(model), "forward", vars(model).pop("forward")))
    try:
        yield
    finally:
        for table, name, value in hidden:
            table[name] = value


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
