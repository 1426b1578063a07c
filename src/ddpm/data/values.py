"""What a set's values are: their type, their range, and whether they are labels. It is found by looking at them."""

import collections
import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from ddpm.config import DataConfig

# A grey set with this few whole values is a label map. With up to `MOST_LEVELS`, it must also be made of flat regions.
FEW_LEVELS, MOST_LEVELS, FLAT_SHARE = 16, 192, 0.75
# JPEG may leave the channels of a grey picture this far apart.
GREY_TOLERANCE = 2
# A channel that would get less than this share of a common range gets one of its own.
LEAST_SHARE_OF_RANGE = 0.25


class Values(NamedTuple):
    dtype: str = "uint8"
    range: Any = None
    """(low, high), or one such for each channel. None means 0 to 255."""
    levels: tuple[float, ...] = ()

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        is_usual = data.dtype in (None, "uint8") and data.range == (0, 255)
        return cls(data.dtype or "uint8", None if is_usual else data.range, data.levels or ())

    @property
    def are_pictures(self) -> bool:
        return self == Values()

    def __str__(self) -> str:
        if self.levels:
            shown = ", ".join(f"{level:g}" for level in self.levels[:12]) + ", ..." * (len(self.levels) > 12)
            return f"{self.dtype} labels ({shown})"
        pairs = np.reshape(self.range or (0, 255), (-1, 2))
        return f"{self.dtype} values from " + " and ".join(f"{low:g} to {high:g}" for low, high in pairs)


class Extremes:
    """Each channel's lowest and highest value so far."""

    def __init__(self) -> None:
        self.lows, self.highs = np.array(np.inf), np.array(-np.inf)

    def add(self, image: np.ndarray) -> None:
        if image.dtype != np.uint8:
            planes = np.moveaxis(image, -1, 0)
            self.lows = np.minimum(self.lows, [plane.min() for plane in planes])
            self.highs = np.maximum(self.highs, [plane.max() for plane in planes])

    def values(self, dtype: str, levels: tuple[float, ...]) -> Values:
        if levels or dtype == "uint8":
            return Values(dtype, None, levels)
        lows, highs = (self.lows, self.highs) if dtype == "float32" else np.rint([self.lows, self.highs])
        low, high, spans = float(lows.min()), float(highs.max()), highs - lows
        if spans.any() and spans.min() < LEAST_SHARE_OF_RANGE * (high - low):
            return Values(dtype, tuple(zip(lows.tolist(), highs.tolist(), strict=True)))
        return Values(dtype, (low, high if high > low else low + 1))


def narrowest(low: float, high: float, choices: tuple[str, ...] = ("uint8", "uint16", "int16")) -> str:
    """The type for whole numbers between these two."""
    return next((name for name in choices if np.iinfo(name).min <= low and high <= np.iinfo(name).max), "float32")


@dataclasses.dataclass
class Survey:
    """What has been seen of some images, as they are stored. Surveys add up."""

    types: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """Images by type. Whole numbers of a type that we don't keep count as "whole"."""
    channels: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    low: float = math.inf
    high: float = -math.inf
    is_grey: bool = True
    is_resized: bool = False
    levels: frozenset[float] | None = frozenset()
    """None once the values can't be labels."""
    neighbours: int = 0
    equal_neighbours: int = 0
    polarities: frozenset[str] = frozenset()
    """DICOM's names for whether the lowest value is black or white."""
    deep: "Survey | None" = None
    """Of the images that aren't 8-bit. A set of those leaves out any others, such as a preview."""

    @classmethod
    def of(cls, images: np.ndarray, channels: int, is_resized: bool) -> Self:
        """Of finite NHWC images, which count as having that many `channels`."""
        kind, name = images.dtype.kind, images.dtype.name
        name = name if name in ("uint8", "uint16", "int16") else {"f": "float32", "b": "uint8"}.get(kind, "whole")
        low, high = float(images.min()), float(images.max())
        is_grey = images.shape[3] == 1 or (channels == 3 and _is_grey(images, name == "uint8" and high > 64))
        counts = collections.Counter({name: len(images)}), collections.Counter({channels: len(images)})
        survey = cls(*counts, low, high, is_grey, is_resized, None)
        values = images[..., :1] if is_grey else images
        if (is_grey or high <= FEW_LEVELS) and (levels := _few_whole_values(values)) is not None:
            left, right = values[:, :, :-1], values[:, :, 1:]
            counted = (left != 0) | (right != 0)  # a black background is flat in any image
            survey.levels, survey.neighbours = levels, int(counted.sum())
            survey.equal_neighbours = int((counted & (left == right)).sum())
        return survey if name == "uint8" else dataclasses.replace(survey, deep=survey)

    def __add__(self, other: "Survey") -> "Survey":
        levels = None if self.levels is None or other.levels is None else self.levels | other.levels
        return Survey(
            self.types + other.types,
            self.channels + other.channels,
            min(self.low, other.low),
            max(self.high, other.high),
            self.is_grey and other.is_grey,
            self.is_resized or other.is_resized,
            levels if levels is not None and len(levels) <= MOST_LEVELS else None,
            self.neighbours + other.neighbours,
            self.equal_neighbours + other.equal_neighbours,
            self.polarities | other.polarities,
            self.deep + other.deep if self.deep and other.deep else self.deep or other.deep,
        )

    def dtype(self) -> str:
        """A mostly 8-bit set stays 8-bit. Otherwise it is the narrowest type that holds every image."""
        deep = self.types.keys() - {"uint8"}
        if 2 * self.types["uint8"] > self.types.total():
            return "uint8"
        if "float32" in deep:
            return "float32"
        if deep == {"whole"}:
            return narrowest(self.low, self.high)
        return narrowest(self.low, self.high, ("int16", "uint16") if "int16" in deep else ("uint16", "int16"))

    def remarks(self, dtype: str) -> list[str]:
        """What the user should know about reading these images as that type."""
        scaled = self.types.total() - self.types["uint8"] - self.types["whole"]
        found = {
            f"{scaled:,} deeper image(s) were made into 8 bits where they could be": dtype == "uint8" and scaled,
            "some are negatives (MONOCHROME1) and some are not; train on each kind apart": len(self.polarities) > 1,
        }
        return [remark for remark, holds in found.items() if holds]

    def labels(self) -> tuple[float, ...]:
        """The values, if these are label maps."""
        levels = sorted(self.levels or ())
        is_flat = self.equal_neighbours >= FLAT_SHARE * self.neighbours
        if len(levels) < 2 or (len(levels) > FEW_LEVELS and not is_flat):
            return ()
        # Line art and the like already use the whole range, and need antialiasing when they shrink.
        is_drawing = np.allclose(levels, np.linspace(0, 255, len(levels)), atol=1) and self.is_resized
        return () if is_drawing else tuple(levels)


def _is_grey(images: np.ndarray, roughly: bool) -> bool:
    def holds(part: np.ndarray) -> bool:
        spread = np.subtract(part[..., :3].max(axis=-1), part[..., :3].min(axis=-1), dtype=np.float32)
        return bool(spread.max() <= GREY_TOLERANCE * roughly)

    return holds(images[:, ::16, ::16]) and holds(images)  # a glance settles it for most colour pictures


def _few_whole_values(values: np.ndarray) -> frozenset[float] | None:
    for part in (values[:, ::8, ::8], values):
        found = np.flatnonzero(np.bincount(part.ravel())) if part.dtype == np.uint8 else np.unique(part).astype(float)
        if len(found) > MOST_LEVELS or (found % 1).any():
            return None
    return frozenset(map(float, found))
