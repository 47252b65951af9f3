"""What the reader of every label format returns."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from accel_detr.errors import InputError

Box = tuple[float, float, float, float]
#: Called with what is wrong with an entry, which is then left out. It may raise instead.
OnFault = Callable[[str], None]


class Annotation(NamedTuple):
    entry: str  # how messages name it
    category: int  # an index into `LabelledSet.classes`
    box: Box  # left, top, right and bottom, in pixels of the upright picture
    area: float
    is_crowd: bool


@dataclass
class LabelledImage:
    path: str
    size: tuple[int, int]  # upright
    annotations: list[Annotation] = field(default_factory=list)


@dataclass
class LabelledSet:
    classes: list[str]
    images: list[LabelledImage]
    #: Images whose boxes were moved to fit the file, and why.
    adjustments: list[str]

    def regrouped(self, new_names: Mapping[int, str], classes: list[str]) -> "LabelledSet":
        """With these `classes`. Boxes move to their class's new name, and without one are dropped."""
        moves = {index: classes.index(name) for index, name in new_names.items()}

        def moved(notes: list[Annotation]) -> list[Annotation]:
            return [note._replace(category=moves[note.category]) for note in notes if note.category in moves]

        images = [LabelledImage(image.path, image.size, moved(image.annotations)) for image in self.images]
        return LabelledSet(classes, images, self.adjustments)

    def box_counts(self) -> Counter[int]:
        """For each class, without crowds."""
        return Counter(note.category for image in self.images for note in image.annotations if not note.is_crowd)


def refuse(fault: str) -> None:
    raise InputError(f"{fault}. Correct or remove that entry.")
