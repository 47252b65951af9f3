"""Turns the classes that a user names into label ids, or into phrases for a model with text prompts."""

import difflib
import re
from collections.abc import Mapping, Sequence

from accel_detr.errors import InputError
from accel_detr.labels.class_names import ids_named

Classes = str | Sequence[str | int] | None
#: What models call the ids that their data set lacks.
_UNUSED = re.compile(r"(?i)n/a|none|_*background_*")


def phrases_of(classes: Classes, learnt: Mapping[int, str]) -> list[str]:
    """Return the phrases to look for. By default they are the classes that a fine-tuned model has learnt."""
    if classes is None:
        phrases = [name for name in learnt.values() if not name.startswith("LABEL_")]
    else:
        texts = classes.split(".") if isinstance(classes, str) else classes  # as in "a cat. a dog."
        phrases = [str(text).strip() for text in texts if str(text).strip()]
    if not phrases:
        raise InputError("This model finds what you name. Pass classes=['a cat', 'a dog'] (--classes).")
    return phrases


def label_ids_of(classes: Classes, names: dict[int, str]) -> list[int] | None:
    """Return the label ids to keep, or None for all."""
    if classes is None:
        return None
    wanted = [classes] if isinstance(classes, str) else classes
    return [number for name in wanted for number in _ids_of(name, names)]


def _ids_of(name: str | int, names: dict[int, str]) -> list[int]:
    ids = ids_named(name.strip(), names) if isinstance(name, str) else []
    if not ids and str(name).strip().isdecimal() and int(name) in names:
        if _UNUSED.fullmatch(names[int(name)]):
            used = [f"{number} is {label!r}" for number, label in sorted(names.items()) if not _UNUSED.fullmatch(label)]
            raise InputError(f"This model does not use the id {name}. In it, {', '.join(used[:3])}. Name the class.")
        return [int(name)]
    if not ids:
        known = sorted(set(names.values()))
        close = difflib.get_close_matches(str(name), known, n=3)
        advice = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"It has: {', '.join(known)}."
        raise InputError(f"The model has no class {name!r}. {advice}")
    return ids
