"""A stand-in for Intel's Gaudi bridge, on CPU tensors. STANDIN_RELEASE picks the release that it behaves like."""

import os


def release():
    return tuple(map(int, os.environ["STANDIN_RELEASE"].split(".")))


def lazy_by_environment():
    return os.environ.get("PT_HPU_LAZY_MODE", "1" if release() < (1, 21) else "0") != "0"


def autoload():
    """torch calls this while it is being imported."""
    if not lazy_by_environment():
        import habana_frameworks.torch.utils.internal  # noqa: F401


if "STANDIN_BRIDGE" in os.environ:
    from tests.hpu import real_bridge

    real_bridge.install(os.environ["STANDIN_BRIDGE"])
