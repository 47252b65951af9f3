"""Chooses the bridge's mode, which is fixed when torch or the bridge is first imported."""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

VARIABLE = "PT_HPU_LAZY_MODE"


def prefer_lazy() -> bool:
    """Select lazy mode, the only one with HPU graphs, if it is supported and no mode is fixed yet.

    Return whether it was selected.
    """
    if VARIABLE in os.environ or "torch" in sys.modules or not _supports_lazy():
        return False
    os.environ[VARIABLE] = "1"
    return True


def _supports_lazy() -> bool:
    """Tell whether this installation can run in lazy mode.

    It needs its own plugin, and Intel's fork of torch: 2.5.1a0+git6fc067b, or 2.7.1+hpu_1.22.0 and later.
    """
    bridge = importlib.util.find_spec("habana_frameworks")
    folders = (bridge and bridge.submodule_search_locations) or []
    has_plugin = any(Path(folder, "torch", "lib", "libhabana_pytorch_plugin.so").exists() for folder in folders)
    return has_plugin and importlib.metadata.version("torch").partition("+")[2].startswith(("git", "hpu"))
