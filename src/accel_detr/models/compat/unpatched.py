"""transformers' own losses, also after optimum-habana has replaced their methods with ones that raise."""

import builtins
import importlib.util
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from transformers.loss.loss_for_object_detection import ImageLoss

_PACKAGE = "transformers.loss"


def unpatched(loss_function: Callable[..., Any]) -> Callable[..., Any]:
    is_patched = ImageLoss.forward.__module__.startswith("optimum.")
    if not is_patched or not getattr(loss_function, "__module__", "").startswith(_PACKAGE):
        return loss_function
    return getattr(_private_copy(loss_function.__module__), loss_function.__name__)


@cache
def _private_copy(name: str) -> ModuleType:
    """Return a fresh copy of the module, made by running it again.

    What it imports from its siblings comes from private copies too.
    """

    def import_(target: str, globals_: Any = None, locals_: Any = None, names: Any = (), level: int = 0) -> Any:
        return (
            _private_copy(f"{_PACKAGE}.{target}") if level == 1 else __import__(target, globals_, locals_, names, level)
        )

    spec = importlib.util.find_spec(name)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    module.__dict__["__builtins__"] = vars(builtins) | {"__import__": import_}
    spec.loader.exec_module(module)
    return module
