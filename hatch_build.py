"""Puts the CPU kernels into the wheel, built for each instruction set. Without a compiler, the wheel is pure Python."""

import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE = Path(__file__).resolve().parent / "src"
sys.path.insert(0, str(_SOURCE))

from accel_detr.common import cxx  # noqa: E402
from accel_detr.errors import KernelError  # noqa: E402

_COST = (
    "accel-detr is installed without its CPU kernels: {}. It builds them at first use if there is a compiler by then. "
    "If not, models run on torch's kernels, which is much slower, and int8 is not available."
)


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="accel_detr-")
        if version == "editable":  # its source will change, so it builds at first use
            return
        try:
            build_data["force_include"] |= self._libraries()
        except KernelError as error:
            self.app.display_warning(_COST.format(error))
            return
        platform = self.build_config.builder.get_best_matching_tag().rpartition("-")[2]
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}  # ctypes needs no version of Python

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _libraries(self) -> dict[str, str]:
        """Each built file, and its path in the wheel."""
        prebuilt, kernels = runpy.run_path(str(_SOURCE / "accel_detr/cpu/prebuilt.py")), _SOURCE / "accel_detr/cpu/csrc"
        if (compiler := cxx.find_compiler()) is None:
            raise cxx.missing_compiler()
        folder, (*tuned, baseline) = prebuilt["folder_for"](kernels).relative_to(_SOURCE), prebuilt["targets"]()

        def build(name: str, sources: Path, flags: list[str]) -> dict[str, str]:
            (work := Path(self._scratch.name, name)).mkdir()
            return {str(cxx.build(sources, work, compiler, flags)): f"{folder.as_posix()}/{name}.so"}

        libraries = build("probe", prebuilt["PROBE_SOURCES"], baseline.flags())
        with ThreadPoolExecutor(2) as pool:  # one unit takes most of a library's time
            needed, *optional = (pool.submit(build, one.name, kernels, one.flags()) for one in [baseline, *tuned])
            libraries |= needed.result()
            for target, built in zip(tuned, optional, strict=True):
                try:
                    libraries |= built.result()
                except KernelError as error:  # the compiler is older than the instructions
                    self.app.display_warning(f"CPUs with {target.name} will use the next best kernels: {error}.")
        return libraries
