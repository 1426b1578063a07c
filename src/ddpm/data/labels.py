"""From the names and numbers that people and data sets give classes, to a model's class numbers."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ddpm.errors import UserError, option
from ddpm.system.progress import printable

NO_LABEL = -1
CLASSES_SHOWN = 100
MAX_CLASSES = 100_000

Labels: TypeAlias = int | str | Sequence[int | str] | np.ndarray


class Labelled(NamedTuple):
    """Each image's class, as its place among `classes`."""

    places: np.ndarray
    classes: Sequence[str]

    def as_arrays(self) -> dict[str, np.ndarray]:
        """For an `.npz` file. A class that is named by a number is written as that number, whatever its place."""
        numbers = [int(name) for name in self.classes if name.isdecimal()]
        if len(set(numbers)) == len(self.classes) and max(numbers) < MAX_CLASSES:
            return {"arr_1": np.array(numbers, np.int32)[self.places]}
        return {"arr_1": self.places, "classes": np.array(self.classes)}


def in_order(classes: Sequence[str]) -> list[str]:
    """Classes that are all named by numbers go by their value, so that 10 follows 9. Others stay as they are."""
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else list(classes)


def class_numbers(classes: Sequence[str], labels: Labels) -> np.ndarray:
    """One or several labels; in text, several are separated by commas."""
    if not classes:
        raise UserError(f"This model has no classes. Leave out {option.labels}, or train with model.conditional=true.")
    # Were the classes called 1, 2 and 10, "2" could be a name or a place; so where names are numbers, only they count.
    by_place = not any(name.isdecimal() for name in classes)
    numbers = {str(place): place for place in range(len(classes)) if by_place} | _by_name(classes)
    if isinstance(labels, str) and _plain(labels) not in numbers:
        labels = [label.strip() for label in labels.split(",")]
    asked = [str(label) for label in np.ravel(labels)]
    found = [numbers.get(label, numbers.get(_plain(label))) for label in asked]
    if None in found or not found:
        valid = [f"{place} {name}" if by_place else name for place, name in enumerate(classes[:CLASSES_SHOWN])]
        more = f" and {len(classes) - CLASSES_SHOWN:,} more" if len(classes) > CLASSES_SHOWN else ""
        wrong = asked[found.index(None)] if found else ""
        raise UserError(f"There is no class {wrong!r}. Choose from: {printable(', '.join(valid))}{more}.")
    return np.array(found, np.int32)


def places_by_name(classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Each name's place among `classes`, or `NO_LABEL`."""
    numbers = _by_name(classes)
    return np.array([numbers.get(name, numbers.get(_plain(name), NO_LABEL)) for name in names], np.int32)


def renumbered(
    labels: np.ndarray | None, own_classes: Sequence[str], classes: Sequence[str], why_none: str | None = None
) -> np.ndarray:
    """A data set's labels, which count among its `own_classes`, as numbers among a model's `classes`."""
    if labels is None and why_none:
        raise UserError(f"The classes can't be used: {printable(why_none)}. Mend that, or set model.conditional=false.")
    if labels is None:
        raise UserError(
            "Not every image has a class. In a folder, each must be in its class's subfolder, with none beside those; "
            "an array's labels must be names, or whole numbers from 0. Or set model.conditional=false."
        )
    used, places = np.unique(labels, return_inverse=True)
    return class_numbers(classes, [own_classes[number] for number in used])[places]


def _by_name(classes: Sequence[str]) -> dict[str, int]:
    """An exact spelling wins, as two classes may differ only in case."""
    return {spell(name): place for spell in (_plain, str) for place, name in enumerate(classes)}


def _plain(name: str) -> str:
    """The name without its case, its leading zeros, or macOS's way of spelling accents."""
    return str(int(name)) if name.isdecimal() else unicodedata.normalize("NFC", name).casefold()
