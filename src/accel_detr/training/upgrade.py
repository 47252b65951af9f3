"""What the run folder of an earlier release means today. A resumed run goes on as it began, and keeps its format."""

from dataclasses import dataclass
from typing import Any

from accel_detr.training.recipe import Recipe

FORMAT = 3


@dataclass(frozen=True)
class Conventions:
    """How a run does the things that have changed between releases. The defaults are today's."""

    format: int = FORMAT
    #: Whether labels are found as 0.1.0 found them. That release also missed faults that are reported now.
    reads_labels_as_0_1_0: bool = False
    #: Whether the validation images are drawn by the run's seed, and not by their content.
    holds_out_by_seed: bool = False
    #: Whether large JPEGs are decoded at a reduced size, whatever the settings say.
    decodes_fast: bool = False
    #: Whether the model from before the first step is saved, and can be the best one.
    keeps_start: bool = True
    #: The recipe of checkpoints that do not hold one.
    fallback_recipe: Recipe | None = None


def upgrade(description: dict[str, Any] | None) -> Conventions:
    """Return the conventions of the run that this run.json describes, or of a new run."""
    stored = description.get("format") if description else None
    if stored not in (1, 2):
        return Conventions()
    first_recipe = Recipe(uncropped_epochs=0, keeps_dropout=True, averages_weights=False, chooses_parameters=False)
    return Conventions(
        stored,
        reads_labels_as_0_1_0=True,
        holds_out_by_seed=True,
        decodes_fast=True,
        keeps_start=stored == 2,
        fallback_recipe=first_recipe if stored == 1 else None,
    )
