"""Puts the Python modules of a checkout of Intel's bridge in place of the stand-in's. ci/bridge.sh uses this."""

import importlib.abc
import importlib.util
import sys
from pathlib import Path

PACKAGE = "habana_frameworks.torch."
# The last one reads what the overwritten torch.save writes.
REAL = ("hpu.graphs", "core.weight_sharing", "core.torch_overwrites", "utils._weights_only_unpickler")
#: What those import and the stand-in lacks: modules whose functions only log, or reset native state.
IDLE = {
    "utils.debug": ("_hg_print", "_set_module_name"),
    "utils._debug_eager_C": ("join_pending_pipeline_threads",),
    "internal": (),
    "internal.bridge_config": ("get_pt_enable_comm_group_cache",),
    "dynamo": (),
    "dynamo.compile_backend": (),
    "dynamo.compile_backend._recipe_compiler_C": ("reset_seeds",),
}


def _nothing(*_):
    return None


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, checkout):
        self.folder = Path(checkout, "python_packages/habana_frameworks/torch")

    def find_spec(self, name, path, target=None):
        inner = name.removeprefix(PACKAGE) if name.startswith(PACKAGE) else None
        if inner in REAL:
            return importlib.util.spec_from_file_location(name, self.folder / f"{inner.replace('.', '/')}.py")
        return importlib.util.spec_from_loader(name, self, is_package=True) if inner in IDLE else None

    def exec_module(self, module):
        vars(module).update(dict.fromkeys(IDLE[module.__name__.removeprefix(PACKAGE)], _nothing))


def install(checkout):
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(checkout))
