"""`ddpm.prepare`, and the images that the other functions take."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from ddpm import cache, files
from ddpm.config import Config, load_config
from ddpm.errors import UserError
from ddpm.images import writing
from ddpm.images.reading import Target
from ddpm.runtime import load_tensorflow

if TYPE_CHECKING:
    from ddpm.data.decoded import ImageSet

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
    if path is not None:
        if not path.lower().endswith(".npz"):
            raise UserError(f"--out must be an .npz file, not '{path}'.")
        files.check_output(path, overwrite)
    load_tensorflow()
    from ddpm.data.opening import load_images

    images = load_images(source_name(data), target, split, tfds_dir)
    if path is not None:
        writing.write_npz(path, images.chunks(), images.count, images.labels)
    return images


def source_name(images: Images) -> str:
    """An array is kept in the cache, so that it has a name for a run to remember, as every other source does."""
    if not isinstance(images, np.ndarray):
        return files.normalise(images)
    if images.dtype.hasobject:
        raise UserError("Give the images as one array of numbers, all of one size, or as a folder of files.")
    pixels = np.ascontiguousarray(images)
    key = [hashlib.sha256(pixels.data).hexdigest(), pixels.shape, str(pixels.dtype)]
    path = cache.path_for("arrays", key).with_suffix(".npy")
    with cache.locked(path):
        if not path.exists():
            with files.writing(str(path)) as file:
                np.save(file, pixels)
    return str(path)


def image_target(image_size: int | tuple[int, int] | None, channels: int | None) -> Target:
    given = {"data.image_size": image_size, "data.channels": channels}
    checked = load_config(Config(), {key: value for key, value in given.items() if value is not None}).data
    return Target(checked.image_size if image_size else None, checked.channels if channels else None)
