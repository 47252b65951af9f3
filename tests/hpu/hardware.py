"""Whether the tests that need a real Gaudi run."""

import os

from accel_detr.hpu import bridge


def is_set(variable):
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")


def why_skipped():
    return bridge.problem() if is_set("GAUDI2_CI") else "GAUDI2_CI=1 selects them"
