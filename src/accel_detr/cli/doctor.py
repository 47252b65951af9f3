"""`accel-detr doctor`."""

import argparse
import dataclasses
import json
from typing import Any

from accel_detr.errors import AccelDetrError, one_line


def register(commands: Any) -> None:
    summary = "show versions, devices, and which backends and precisions can run"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        from accel_detr.cli.diagnosis import diagnose
    except (ImportError, OSError) as error:
        raise AccelDetrError(f"torch does not import ({one_line(error)}). Reinstall it.") from error

    diagnosis = diagnose()
    if arguments.json:
        print(json.dumps(dataclasses.asdict(diagnosis), indent=2))
        return int(bool(diagnosis.problems))

    backends = {
        name: "; ".join(["usable" if health.usable else "not usable", *health.remarks])
        for name, health in diagnosis.backends.items()
    }
    backends["auto"] = diagnosis.automatic_choice or "none"
    sections = {"Versions": diagnosis.versions, "Devices": diagnosis.devices, "Backends": backends}
    sections |= {"Kernels": diagnosis.kernels} if diagnosis.kernels else {}
    for heading, rows in (sections | {"Precisions": diagnosis.precisions}).items():
        print(heading, *(f"  {name:<14}{value}" for name, value in rows.items()), sep="\n")
    for problem in diagnosis.problems:
        print(f"Problem: {problem}")
    return int(bool(diagnosis.problems))
