"""Dispatches to a subcommand. Each one imports torch only when it runs, so that --help is instant."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import accel_detr
from accel_detr.cli import bench, detect, doctor, evaluate, train
from accel_detr.cli.text import printable
from accel_detr.errors import AccelDetrError
from accel_detr.hpu.mode import prefer_lazy


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="accel-detr", description=accel_detr.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {accel_detr.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (detect, evaluate, train, bench, doctor):
        command.register(commands)
    arguments = parser.parse_args(argv)
    if not getattr(arguments, "compile", False):  # which needs a Gaudi's eager mode
        prefer_lazy()
    return run_plainly(lambda: arguments.run(arguments))


def run_plainly(job: Callable[[], int]) -> int:
    """Runs a program, printing warnings and the errors that a user can fix as single lines."""

    def show(message: Any, *details: Any, **more: Any) -> None:
        print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            return job()
        except AccelDetrError as error:
            print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # piped into `head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
