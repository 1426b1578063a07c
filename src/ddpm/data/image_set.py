"""Exactly the images that training and evaluation see, wherever they are kept."""

import abc
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ddpm.data.values import Values
from ddpm.io.rows import Rows
from ddpm.system import progress

SKIPPED_SHOWN = 20


@dataclasses.dataclass
class Facts:
    """All of it can be written as JSON."""

    count: int
    shape: Sequence[int]
    values: Sequence[Any]
    digest: str
    """Of the pixels in their order, wherever they came from."""
    split: str | None
    """Which of its splits this is, if the source has any."""
    classes: list[str]
    no_labels: str | None
    left_out: Sequence[str]
    skipped: Sequence[Sequence[str]] = ()
    patches_of: int | None = None
    """How many images the patches are cut from."""
    remarks: Sequence[str] = ()


class ImageSet(Rows):
    block_sizes: np.ndarray | None = None
    """If it is read where it lies: the sizes of the runs of images that are read together."""
    blocks_in_memory = 0
    cache_bytes = 0

    def __init__(self, name: str, facts: Facts) -> None:
        dtype, limits, levels = facts.values
        limits = limits and tuple(tuple(part) if isinstance(part, list | tuple) else part for part in limits)
        super().__init__(facts.count, facts.shape, dtype)
        self.name, self.values, self.digest, self.split = (
            name,
            Values(dtype, limits, tuple(levels)),
            facts.digest,
            facts.split,
        )
        self.classes, self.no_labels, self.left_out = facts.classes, facts.no_labels, facts.left_out
        self.skipped, self.patches_of = [tuple(pair) for pair in facts.skipped], facts.patches_of
        self._remarks = facts.remarks
        self._chosen: np.ndarray | slice = slice(None)

    @abc.abstractmethod
    def _read(self, numbers: np.ndarray, places: np.ndarray | None) -> np.ndarray: ...

    @abc.abstractmethod
    def _labels(self) -> np.ndarray | None: ...

    @abc.abstractmethod
    def _own_sizes(self) -> np.ndarray: ...

    @property
    def labels(self) -> np.ndarray | None:
        labels = self._labels() if self.classes else None
        return None if labels is None else labels[self._chosen]

    @property
    def own_sizes(self) -> np.ndarray:
        """Each image's height and width in the source."""
        return self._own_sizes()[self._chosen]

    def read(self, indices: Sequence[int] | np.ndarray, places: np.ndarray | None = None) -> np.ndarray:
        """With `places`, [N, 2] in [0, 1), a patch is cut that far down and across its image."""
        indices = np.asarray(indices, int)
        return self._read(indices if isinstance(self._chosen, slice) else self._chosen[indices], places)

    def subset(self, count: int) -> Self:
        """A fixed random choice, in order. The first images of a set sorted by class would all be of one class."""
        if count >= self.count:
            return self
        part, chosen = copy.copy(self), np.sort(np.random.RandomState(0).permutation(self.count)[:count])
        part.count, part.digest = count, f"{self.digest} {count}"
        part._chosen = chosen if isinstance(self._chosen, slice) else self._chosen[chosen]
        return part

    def present_classes(self) -> list[str]:
        """The classes that have at least one image."""
        return [] if self.labels is None else [self.classes[number] for number in np.unique(self.labels)]

    def count_among(self, others: "ImageSet") -> int | None:
        """How many of the others are among these images, as they are or mirrored. None if that can't be told."""
        return None

    def summary(self, most_skipped: int | None = SKIPPED_SHOWN) -> str:
        names = ", ".join(map(progress.printable, self.classes[:12])) + (", ..." if len(self.classes) > 12 else "")
        classes = f"{len(self.classes)} classes ({names})" if self.classes else "no classes"
        classes += f" ({progress.printable(self.no_labels)})" if self.no_labels else ""
        count = f"{self.count:,} images" if self.patches_of is None else f"{self.patches_of:,} images, as patches"
        values = "" if self.values.are_pictures else f", {self.values}"
        lines = [f"{count} of {'x'.join(map(str, self.shape))}{values}, {classes}, {len(self.skipped)} skipped"]
        lines[0] += f", from the split '{self.split}'" if self.split else ""
        lines[0] += ", read where they lie" * (self.block_sizes is not None)
        lines[0] += f"; not read: {', '.join(self.left_out)}" if self.left_out else ""
        lines[0] += "".join(f"; {remark}" for remark in self._remarks)
        lines += [f"  skipped {progress.printable(name)}: {why}" for name, why in self.skipped[:most_skipped]]
        if len(lines) <= len(self.skipped):
            lines.append("  ... `ddpm prepare` lists them all")
        return "\n".join(lines)
