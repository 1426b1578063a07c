"""What images are to be made into, and what comes of trying."""

from typing import NamedTuple, Self

import numpy as np

from ddpm.config import DataConfig
from ddpm.data.values import Survey


class Target(NamedTuple):
    """What images are made into. Most fields are `DataConfig`'s, and None leaves that to the images."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    colour_profiles: bool = True
    dtype: str | None = "uint8"
    levels: tuple[float, ...] | None = ()
    crop: bool = False
    """Keep each image at its own size, which must be at least `size`."""
    plain: bool = False
    finds_grey: bool = True

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        plain, levels = data.plain_pictures, () if data.range else data.levels
        dtype, levels = (data.dtype or "uint8", levels or ()) if plain else (data.dtype, levels)
        return cls(data.image_size, data.channels, data.colour_profiles, dtype, levels, data.crop, plain, not plain)

    @classmethod
    def for_model(cls, data: DataConfig) -> Self:
        """For images other than the model's own data, which are read in today's way whenever it was trained."""
        return cls.of(data.settled)._replace(colour_profiles=True, plain=False)

    @property
    def is_settled(self) -> bool:
        return None not in (self.channels, self.dtype, self.levels)

    def settled(self, survey: Survey) -> Self:
        """With what was left to the images filled in."""
        dtype = self.dtype or survey.dtype()
        survey = survey.deep if dtype != "uint8" and survey.deep else survey
        usual = 1 if survey.is_grey and self.finds_grey else max(survey.channels, key=survey.channels.__getitem__)
        usual = 3 if usual == 1 and not survey.is_grey and 3 in survey.channels else usual
        levels = survey.labels() if self.levels is None else self.levels
        return self._replace(channels=self.channels or usual, dtype=dtype, levels=levels)

    def resizes(self, own_size: tuple[int, ...]) -> bool:
        return not self.crop and self.size not in (None, own_size)


class Picture(NamedTuple):
    pixels: np.ndarray
    """HWC, made into the target."""
    own_size: tuple[int, int]
    """The upright image's height and width before that."""
    survey: Survey


class Unreadable(Exception):
    """This one image can't be used. The message says why."""

    survey = Survey()
    """If it only doesn't suit the target, it still counts in choosing one."""


class NotAnImage(Unreadable):
    pass
