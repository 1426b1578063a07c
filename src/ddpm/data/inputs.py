"""The few images that are given to be edited, read as training data would be."""

import os
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from ddpm.data.folders import looks_like_image
from ddpm.data.opening import load_images
from ddpm.data.pictures import Picture, Target, Unreadable, decode, fit_arrays, from_pillow
from ddpm.errors import UserError
from ddpm.io import files
from ddpm.system import progress

MAX_VALUES = 2**28

Input: TypeAlias = files.PathLike | np.ndarray | Image.Image
Inputs: TypeAlias = Input | Sequence[Input]


class Read(NamedTuple):
    pixels: np.ndarray
    """uint8 NHWC."""
    own_sizes: np.ndarray
    """Each image's height and width before it was resized and cropped."""


def listed(inputs: Inputs) -> list[Input]:
    return [inputs] if isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image) else list(inputs)


def read_inputs(inputs: Inputs, target: Target) -> Read:
    """Image files, data sources, Pillow images, or uint8 arrays that are HW, HWC or NHWC."""
    batches = [_read(item, target) for item in listed(inputs)]
    if not batches:
        raise UserError("There is no input image. Name one or more.")
    return Read(*map(np.concatenate, zip(*batches, strict=True)))


def check_fits_in_memory(count: int, shape: Sequence[int]) -> None:
    if count > (most := MAX_VALUES // int(np.prod(shape))):
        raise UserError(f"{count:,} images are over the limit of {most:,} at once, at this size. Ask for fewer.")


def _one(picture: Picture) -> Read:
    return Read(picture.pixels[None], np.array([picture.own_size]))


def _read(item: Input, target: Target) -> Read:
    if isinstance(item, Image.Image):
        try:
            return _one(from_pillow(item, target))
        except Unreadable as error:
            raise UserError(f"Can't use this Pillow image: {error}. Convert it to 8 bits.") from None
    if not isinstance(item, str | os.PathLike):
        array = np.asarray(item)
        array = array * np.uint8(255) if array.dtype == bool else array
        if array.dtype != np.uint8 or not 2 <= array.ndim <= 4 or not array.size:
            raise UserError(
                f"An image must be a uint8 HW, HWC or NHWC array, not {array.dtype} of shape {array.shape}."
            )
        batch = array if array.ndim == 4 else np.atleast_3d(array)[None]
        return Read(fit_arrays(batch, target), np.tile(batch.shape[1:3], (len(batch), 1)))
    path = files.normalise(item)
    if not looks_like_image(path) or files.is_folder(path):
        images = load_images(os.fspath(item), target)
        check_fits_in_memory(images.count, images.shape)
        if images.skipped or images.left_out:
            progress.say(f"{images.name}: {images.summary()}")
        return Read(images.read(range(images.count)), images.own_sizes)
    try:
        with files.opened(path) as file:
            return _one(decode(file, target))
    except FileNotFoundError:
        raise UserError(f"There is no file '{path}'. Check the path.") from None
    except Unreadable as error:
        raise UserError(f"Can't read '{path}': {error}. Give a PNG, a JPEG or another image file.") from None
