"""A program that follows the release's user docs finds its names, arguments and flags."""

import json

import pytest

from tests.released.make_documented_names import FILE, arguments_of, flags

RELEASED = json.loads(FILE.read_text())


def takes_every_call_of(old, new):
    old, new = old.split(), new.split()
    by_place = [[name.rstrip("=") for name in names if not name.startswith("*")] for names in (old, new)]
    is_kept = all(name in new or f"{name}=" in new for name in old)
    added = [name for name in new if name not in old and name.rstrip("=") not in old]
    in_order = by_place[1][: len(by_place[0])] == by_place[0]
    return is_kept and in_order and all(name.endswith("=") or name.startswith(("**", "...")) for name in added)


def test_the_comparison_of_arguments_can_fail():
    assert takes_every_call_of("a b= *c", "a= b= d= *c *e=")
    assert not any(takes_every_call_of("a b=", new) for new in ("a", "a b", "a c= b=", "a b= *c", "a *b=", "x b="))
    with pytest.raises(AttributeError):
        arguments_of("Detector.no_such_method")


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_takes_its_arguments(name):
    assert takes_every_call_of(RELEASED["names"][name], arguments_of(name))


def test_every_flag_is_there():
    now = flags()
    for command, released in RELEASED["flags"].items():
        assert set(released.split()) <= set(now[command].split())
