"""Writes the list of what a program could import from the release, with the arguments that each name took.

Copy it to the same place in a checkout of 19328ee, and there run:

    PYTHONPATH=src python -m tests.released.make_public_names

Then take out the names in data/, jobs/, training/ and detection/ that neither the docs nor the example show.
"""

import argparse
import ast
import importlib
import inspect
import json
import pkgutil
from pathlib import Path
from unittest import mock

import accel_detr
from accel_detr.cli.main import main

FILE = Path(__file__).with_name("public_names.json")


def arguments_of(function):
    """In order. "*" comes before those that go by name only, and "=" after those that may be left out."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    marks = {"VAR_POSITIONAL": "...", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*"}
    return " ".join(marks.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in parameters)


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            main([])
        except SystemExit:
            commands = parse.call_args.args[0]._subparsers._group_actions[0].choices
    return {name: " ".join(sorted(parser._option_string_actions)) for name, parser in commands.items()}


def _defined_in(body):
    for node in body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names = [part.id for target in filter(None, targets) for part in ast.walk(target) if isinstance(part, ast.Name)]
        for name in [node.name] if hasattr(node, "name") else names:
            if not name.startswith("_"):
                yield name, node


def _names_of(module):
    found = dict.fromkeys(getattr(module, "__all__", ()))
    for name, node in _defined_in(ast.parse(inspect.getsource(module)).body):
        value = getattr(module, name)
        found[name] = arguments_of(value) if hasattr(node, "name") else None
        for member, inner in _defined_in(node.body if isinstance(node, ast.ClassDef) else []):
            if hasattr(value, member):
                found[f"{name}.{member}"] = arguments_of(getattr(value, member)) if hasattr(inner, "name") else None
    return found


if __name__ == "__main__":
    paths = [info.name for info in pkgutil.walk_packages(accel_detr.__path__, "accel_detr.") if "__" not in info.name]
    modules = {path: _names_of(importlib.import_module(path)) for path in ["accel_detr", *paths]}
    FILE.write_text(json.dumps({"flags": flags(), "modules": modules}, indent=1) + "\n")
