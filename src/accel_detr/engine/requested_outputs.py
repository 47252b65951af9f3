"""Lets a caller that reads only some of a model's outputs spare it the rest."""

from contextlib import AbstractContextManager
from typing import Any

from accel_detr.engine import call_state, gate


def only(requested: tuple[str, ...] | None) -> AbstractContextManager[None]:
    """Make models return a dict of only these outputs inside the block. None asks for everything."""
    return call_state.changed(requested_outputs=requested)


def names() -> tuple[str, ...] | None:
    """Return the names of the outputs that the caller reads, or None for all."""
    return None if gate.is_being_recorded() else call_state.current.requested_outputs


def includes(name: str) -> bool:
    requested = names()
    return requested is None or name in requested


def trimmed(outputs: Any) -> Any:
    """Return the outputs that the caller reads."""
    requested = names()
    return outputs if requested is None else {name: outputs[name] for name in requested}
