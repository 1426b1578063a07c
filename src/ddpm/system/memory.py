"""Refusing work that can't fit in this machine's memory. A CPU that runs out gives no error: the process is killed."""

import os
from typing import NamedTuple

from ddpm.errors import UserError

FLOAT_BYTES = 4


class Footprint(NamedTuple):
    """What a network needs. These are lower bounds, so that nothing that would fit is refused."""

    weights: int = 0
    training_bytes: int = 0
    """For the activations of one image."""
    inference_bytes: int = 0
    values_per_pixel: int = 128
    """Roughly, in one layer. It decides how many images a CPU takes at once."""


def check(needed: int, what: str, setting: str) -> None:
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise UserError(
            f"{what} needs at least {needed / 1e9:,.0f} GB of memory, and this machine has {memory / 1e9:,.0f} GB. "
            f"Lower {setting}."
        )


def check_activations(each: int, images: int, batch_setting: str, size_setting: str) -> None:
    check(each, "One image", size_setting)
    check(images * each, f"Taking {images:,} images at once", batch_setting)
