"""`ddpm.prepare`, and the images that the other functions take."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from ddpm.api import deferred
from ddpm.config import Config, load_config
from ddpm.data import writing
from ddpm.data.labels import Labelled
from ddpm.data.targets import Target
from ddpm.errors import UserError, option
from ddpm.io import files, outputs

if TYPE_CHECKING:
    from ddpm.data.image_set import ImageSet

Images = files.PathLike | np.ndarray


def prepare(
    data: Images,
    out: files.PathLike | None = None,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    split: str = "train",
    tfds_dir: str | None = None,
    overwrite: bool = False,
) -> ImageSet:
    """Exactly the images that training will see; written to the `.npz` file `out`, if given."""
    target = image_target(image_size, channels)
    path = None if out is None else files.normalise(out)
    if path is not None and not path.lower().endswith(".npz"):
        raise UserError(f"{option.out} must be an .npz file, not '{path}'.")
    with contextlib.nullcontext() if path is None else outputs.claimed(path, overwrite, [data]):
        images = deferred.opening.load_images(data, target, split, tfds_dir)
        if path is not None:
            labels = None if images.labels is None else Labelled(images.labels, images.classes)
            writing.write_npz(path, images.chunks(), images.count, labels)
    return images


def image_target(image_size: int | tuple[int, int] | None, channels: int | None) -> Target:
    given = {"data.image_size": image_size, "data.channels": channels}
    checked = load_config(Config(), {key: value for key, value in given.items() if value is not None}).data
    return Target(checked.image_size if image_size else None, checked.channels, dtype=None, levels=None)
