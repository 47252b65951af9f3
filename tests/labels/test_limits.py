"""Oversized and degenerate files are refused, within a cap on memory and on work."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.photos import photo

YAML, LINE = "names: [a]\ntrain: .\n", "0 .5 .5 .2 .2\n"
#: Each folder's files, where a number stands for so many megabytes of zeros, and what its refusal says.
CASES = {
    "long list": ({"list.txt": 510}, "larger than 500 MB"),
    "list of zeros": ({"list.txt": 60}, "a line of more than"),
    "list of empty lines": ({"list.txt": "\n" * 21_000_000}, "more than 20,000,000 lines"),
    "list of a set": ({"data.yaml": "names: [a]\ntrain: l.txt", "l.txt": 60}, "a line of more than"),
    "large JSON": ({"big.json": 8100}, "larger than 8 GB"),
    "JSON of zeros": ({"big.json": 7000}, "ends in zeros"),
    "long number": ({"data.yaml": YAML, "a.txt": "0" * 100_000 + "x .5 .5 .2 .2"}, "more than 100 digits"),
    "many boxes": ({"data.yaml": YAML, "a.txt": LINE * 1_000_000}, "more than 100,000 objects"),
    "long path": ({"data.yaml": "names: [a]\nval: " + "a/" * 200_000}, "a path of more than"),
    "deep path": ({"data.yaml": f"names: [a]\nx: &p {'a/' * 2000}\nval: [{'*p,' * 1000}]"}, "a path of more than"),
    "many paths": ({"data.yaml": f"names: [a]\nx: &p {'a/' * 90}\nval: [{'*p,' * 9000}]"}, "parts in all"),
    "long name": ({"data.yaml": f'x: &p " {"a" * 400_000}"\nnames: [{"*p," * 20_000}]'}, "more than 1,000 letters"),
    "many names": ({"data.yaml": f"names: [{'a,' * 490_000}]"}, "more than 200,000 entries"),
    "deep XML": ({"a.xml": f"<annotation>{'<a>' * 2_000_000}{'</a>' * 2_000_000}</annotation>"}, "100 levels"),
    "wide XML": ({"a.xml": f"<annotation>{'<a/>' * 3_900_000}</annotation>"}, "500,000 elements"),
    "XML defaults": (
        {"a.xml": f'<!DOCTYPE annotation [<!ATTLIST a x CDATA "{"y" * 10**6}">]><annotation>{"<a/>" * 10**6}'},
        "in its DOCTYPE",
    ),
    "XML namespace": ({"a.xml": f'<annotation xmlns="{"y" * 10**6}">{"<a/>" * 400_000}'}, "a namespace of more"),
}
READER = """
import json, os, resource, sys
from accel_detr.media.finding import find_sources
from accel_detr.labels.formats import read_labels
from accel_detr.errors import InputError

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))  # each of these used to take minutes
refusals = {}
for name in os.listdir():
    try:
        find_sources([f"{name}/list.txt"]) if os.path.exists(f"{name}/list.txt") else read_labels(name)
    except InputError as error:
        refusals[name] = str(error)
json.dump(refusals, sys.stdout)
"""


@pytest.mark.slow
def test_each_gets_its_refusal(tmp_path):
    for name, (files, _) in CASES.items():
        (tmp_path / name).mkdir()
        photo().save(tmp_path / name / "a.jpg")
        for file, content in files.items():
            (tmp_path / name / file).write_text(content if isinstance(content, str) else "")
            if isinstance(content, int):
                os.truncate(tmp_path / name / file, content * 2**20)
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", READER], cwd=tmp_path, env=one_thread, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    refusals = json.loads(done.stdout)
    for name, (_, cause) in CASES.items():
        assert cause in refusals[name]
        assert name in refusals[name]
        assert len(refusals[name]) < 400
