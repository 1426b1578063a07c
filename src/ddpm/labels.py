"""From the names and numbers that people and data sets give classes, to a model's class numbers."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ddpm.errors import UserError
from ddpm.progress import printable

NO_LABEL = -1
CLASSES_SHOWN = 100

Labels: TypeAlias = int | str | Sequence[int | str] | np.ndarray


def class_numbers(classes: Sequence[str], labels: Labels) -> np.ndarray:
    """One or several labels; in text, several are separated by commas."""
    if not classes:
        raise UserError("This model has no classes. Leave out --label, or train with model.conditional=true.")
    # Were the classes called 1, 2 and 10, "2" could be a name or a place; so where names are numbers, only they count.
    by_place = not any(name.isdecimal() for name in classes)
    numbers = {str(place): place for place in range(len(classes)) if by_place}
    numbers |= {name.casefold(): place for place, name in enumerate(classes)}
    numbers |= {name: place for place, name in enumerate(classes)}
    if isinstance(labels, str) and labels.casefold() not in numbers:
        labels = [label.strip() for label in labels.split(",")]
    asked = [str(label) for label in np.ravel(labels)]
    found = [numbers.get(label, numbers.get(label.casefold())) for label in asked]
    if None in found or not found:
        valid = [f"{place} {name}" if by_place else name for place, name in enumerate(classes[:CLASSES_SHOWN])]
        more = f" and {len(classes) - CLASSES_SHOWN:,} more" if len(classes) > CLASSES_SHOWN else ""
        wrong = asked[found.index(None)] if found else ""
        raise UserError(f"There is no class {wrong!r}. Choose from: {printable(', '.join(valid))}{more}.")
    return np.array(found, np.int32)


def renumbered(labels: np.ndarray | None, own_classes: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """A data set's labels, which count among its `own_classes`, as numbers among a model's `classes`."""
    if labels is None:
        raise UserError(
            "Not every image has a class. In a folder, each must be in its class's subfolder, with none beside those; "
            "an array's labels must be names, or whole numbers from 0. Or set model.conditional=false."
        )
    used, places = np.unique(labels, return_inverse=True)
    return class_numbers(classes, [own_classes[number] for number in used])[places]
