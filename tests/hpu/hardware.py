"""Hides a Gaudi from all tests but those for the card, which get a process of their own. Import this before torch.

Once transformers has seen the bridge, Trainer moves every model to it and every torch.compile goes to its compiler.
"""

import importlib.util
import os
import sys
from pathlib import Path

from accel_detr.hpu.mode import prefer_lazy

_HIDING = str(Path(__file__).with_name("hidden"))
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
ON_THE_CARD = "ACCEL_DETR_TEST_ON_THE_CARD" in os.environ


def is_set(variable):
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")


def with_the_bridge():
    """The environment for a child that sees what is installed."""
    path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != _HIDING]
    return {name: value for name, value in os.environ.items() if name != _AUTOLOAD} | {
        "PYTHONPATH": os.pathsep.join(path)
    }


def is_installed():
    return _HIDING in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def why_skipped():
    if not is_set("GAUDI2_CI"):
        return "GAUDI2_CI=1 selects them"
    return None if ON_THE_CARD or is_installed() else "habana_frameworks is not installed"


if ON_THE_CARD:
    prefer_lazy()
elif "habana_frameworks" not in sys.modules and importlib.util.find_spec("habana_frameworks"):
    sys.modules["habana_frameworks"] = None
    os.environ[_AUTOLOAD] = "0"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_HIDING, os.environ.get("PYTHONPATH")]))
