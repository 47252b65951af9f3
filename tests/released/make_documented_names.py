"""Writes the names, arguments and flags that the release's user docs show.

Copy it to the same place in a checkout of c0f9772, and there run:

    PYTHONPATH=src python -m tests.released.make_documented_names
"""

import argparse
import inspect
import json
from operator import attrgetter
from pathlib import Path
from unittest import mock

import accel_detr
from accel_detr.cli.main import main

FILE = Path(__file__).with_name("documented_names.json")
MEMBERS = {
    "ops": "deformable_attention linear_assignment",
    "Detector": "from_pretrained __call__ warm_up for_one_image",
    "Detections": "xywh cxcywh xyxyn xywhn cxcywhn crops draw to_dict to_json to_coco to_supervision",
    "Backend": """
        name priority device_type unavailable_reasons attention deformable_attention linear_assignment fuse_conv linear
        add_layer_norm max_pool has_dense_kernels fuses_learning learning_conv prepare_linear fused_norm
        deformable_attention_around supports int8_problem fastest_float kernels_for capture compile unsupported_options
        captures_steps upload upload_stacked download publish runs_ahead is_capturing is_in_callers_graph
        release_forward turn build_kernels kernels_origin trainer_kit
    """,
}


def arguments_of(name):
    """In order. "*" comes before those that go by name only, and "=" after those that may be left out."""
    try:
        parameters = inspect.signature(attrgetter(name)(accel_detr)).parameters.values()
    except (TypeError, ValueError):
        return ""
    marks = {"VAR_POSITIONAL": "...", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*"}
    return " ".join(marks.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in parameters)


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            main([])
        except SystemExit:
            commands = parse.call_args.args[0]._subparsers._group_actions[0].choices
    return {name: " ".join(sorted(parser._option_string_actions)) for name, parser in commands.items()}


if __name__ == "__main__":
    names = [*accel_detr.__all__, *(f"{owner}.{name}" for owner, some in MEMBERS.items() for name in some.split())]
    documented = {command: some.replace(" --allow_pickle", "") for command, some in flags().items()}
    document = {"flags": documented, "names": {name: arguments_of(name) for name in names}}
    FILE.write_text(json.dumps(document, indent=1) + "\n")
