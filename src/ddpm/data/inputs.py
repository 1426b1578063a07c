"""The few images that are given to be edited, read as training data would be."""

import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from PIL import Image

from ddpm import files, progress
from ddpm.data.folders import looks_like_image
from ddpm.data.opening import load_images
from ddpm.errors import UserError
from ddpm.images.reading import Target, Unreadable, decode, fit_arrays, from_pillow

MAX_VALUES = 2**28

Input: TypeAlias = files.PathLike | np.ndarray | Image.Image
Inputs: TypeAlias = Input | Sequence[Input]


def read_inputs(inputs: Inputs, target: Target) -> np.ndarray:
    """uint8 NHWC from image files, data sources, Pillow images, or uint8 arrays that are HW, HWC or NHWC."""
    items = [inputs] if isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image) else list(inputs)
    batches = [_read(item, target) for item in items]
    if not sum(map(len, batches)):
        raise UserError("There is no input image. Name one or more.")
    return np.concatenate(batches)


def check_fits_in_memory(count: int, shape: Sequence[int]) -> None:
    if count > (most := MAX_VALUES // int(np.prod(shape))):
        raise UserError(f"{count:,} images are over the limit of {most:,} at once, at this size. Ask for fewer.")


def _read(item: Input, target: Target) -> np.ndarray:
    if isinstance(item, Image.Image):
        try:
            item = from_pillow(item, target)
        except Unreadable as error:
            raise UserError(f"Can't use this Pillow image: {error}. Convert it to 8 bits.") from None
    if not isinstance(item, str | os.PathLike):
        array = np.asarray(item)
        array = array * np.uint8(255) if array.dtype == bool else array
        if array.dtype != np.uint8 or not 2 <= array.ndim <= 4 or not array.size:
            raise UserError(
                f"An image must be a uint8 HW, HWC or NHWC array, not {array.dtype} of shape {array.shape}."
            )
        return fit_arrays(array if array.ndim == 4 else np.atleast_3d(array)[None], target)
    path = files.normalise(item)
    if not looks_like_image(path) or files.is_folder(path):
        images = load_images(os.fspath(item), target)
        check_fits_in_memory(images.count, images.shape)
        if images.skipped:
            progress.say(f"{images.name}: {images.summary()}")
        return images.read(range(images.count))
    try:
        with files.reading(path) as file:
            return decode(file, target)[None]
    except FileNotFoundError:
        raise UserError(f"There is no file '{path}'. Check the path.") from None
    except Unreadable as error:
        raise UserError(f"Can't read '{path}': {error}. Give a PNG, a JPEG or another image file.") from None
