"""The choices that a run makes for itself when it begins. Checkpoints carry them, so a resumed run keeps to them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from accel_detr.errors import InputError, one_line

NEW_CLASSES_LR = 1e-4
#: At the rate that new classes need, a model loses more of what it knows than a small data set teaches it.
KNOWN_CLASSES_LR = 2e-5
_FILE = "recipe.json"


@dataclass(frozen=True)
class Recipe:
    #: The peak rate, unless the user names one.
    default_lr: float = NEW_CLASSES_LR
    #: How many epochs at the end see whole images at their full size, as validation does. Cropping slows learning.
    uncropped_epochs: int = 5
    #: Whether the model's dropout stays on, also if the user does not ask for it.
    keeps_dropout: bool = False
    #: Whether an average of the recent weights is validated and saved, in place of the last step's.
    averages_weights: bool = True
    #: Whether we choose which parameters learn. transformers' own choice differs between its versions.
    chooses_parameters: bool = True

    @classmethod
    def for_classes(cls, known_rows: Sequence[int | None]) -> "Recipe":
        return cls(NEW_CLASSES_LR if None in known_rows else KNOWN_CLASSES_LR)

    @classmethod
    def read(cls, checkpoint: Path) -> "Recipe":
        try:
            return cls(**json.loads((checkpoint / _FILE).read_bytes()))
        except FileNotFoundError:  # format 1 had one recipe, and did not write it down
            return cls(uncropped_epochs=0, keeps_dropout=True, averages_weights=False, chooses_parameters=False)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot read {checkpoint / _FILE} ({one_line(error)}). Restore it, or start a new run."
            ) from None

    def write(self, checkpoint: Path) -> None:
        (checkpoint / _FILE).write_text(json.dumps(asdict(self), indent=2))
