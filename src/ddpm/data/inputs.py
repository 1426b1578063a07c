"""The few images that are given to be edited, read as training data would be."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from ddpm.data.arrays import READ_ERRORS, NpySource
from ddpm.data.containers import decode_file
from ddpm.data.fitting import fit_arrays, surveyed
from ddpm.data.folders import looks_like_image
from ddpm.data.opening import load_images
from ddpm.data.pictures import from_pillow
from ddpm.data.targets import Picture, Target, Unreadable
from ddpm.errors import UserError
from ddpm.io import files
from ddpm.system import progress

MAX_VALUES = 2**28

Input: TypeAlias = files.PathLike | np.ndarray | Image.Image
Inputs: TypeAlias = Input | Sequence[Input]


class Read(NamedTuple):
    pixels: np.ndarray
    """NHWC."""
    own_sizes: np.ndarray
    """Each image's height and width before it was resized and cropped."""


def listed(inputs: Inputs) -> list[Input]:
    return [inputs] if isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image) else list(inputs)


def read_inputs(inputs: Inputs, target: Target) -> Read:
    """Image files, data sources, Pillow images, or arrays that are HW, HWC or NHWC."""
    batches = [_read(item, target) for item in listed(inputs)]
    if not batches:
        raise UserError("There is no input image. Name one or more.")
    return Read(*map(np.concatenate, zip(*batches, strict=True)))


def check_fits_in_memory(count: int, shape: Sequence[int]) -> None:
    if count > (most := MAX_VALUES // int(np.prod(shape))):
        raise UserError(f"{count:,} images are over the limit of {most:,} at once, at this size. Ask for fewer.")


def _stacked(pictures: Sequence[Picture]) -> Read:
    return Read(np.stack([picture.pixels for picture in pictures]), np.array([each.own_size for each in pictures]))


def _read(item: Input, target: Target) -> Read:
    if isinstance(item, Image.Image):
        try:
            return _stacked([from_pillow(item, target)])
        except Unreadable as error:
            raise UserError(f"Can't use this Pillow image: {error}.") from None
    if not isinstance(item, str | os.PathLike):
        array = np.asarray(item)
        is_picture = target.dtype == "uint8" and not target.levels
        array = array * np.uint8(255) if array.dtype == bool and is_picture else array
        if (is_picture and array.dtype != np.uint8) or not 2 <= array.ndim <= 4 or not array.size:
            raise UserError(
                f"An image must be a {target.dtype} HW, HWC or NHWC array, not {array.dtype} of shape {array.shape}."
            )
        batch = array if array.ndim == 4 else np.atleast_3d(array)[None]
        try:
            surveyed(batch, target)
            return Read(fit_arrays(batch, target), np.tile(batch.shape[1:3], (len(batch), 1)))
        except Unreadable as error:
            raise UserError(f"Can't use this array: {error}.") from None
    path = files.normalise(item)
    is_one_array = path.endswith(".npy") and files.exists(path) and _is_one_image(path, target)
    if not (looks_like_image(path) or is_one_array) or files.is_folder(path):
        images = load_images(os.fspath(item), target)
        check_fits_in_memory(images.count, images.shape)
        if images.skipped or images.left_out:
            progress.say(f"{images.name}: {images.summary()}")
        return Read(images.read(range(images.count)), images.own_sizes)
    try:
        with files.opened(path) as file:
            return _stacked(decode_file(path, file, target))
    except FileNotFoundError:
        raise UserError(f"There is no file '{path}'. Check the path.") from None
    except Unreadable as error:
        raise UserError(
            f"Can't read '{path}': {error}. Give an image file like those that the model learned."
        ) from None


def _is_one_image(path: str, target: Target) -> bool:
    with contextlib.suppress(*READ_ERRORS), NpySource(path, "").open_images() as stream:
        return len(stream.shape) == 2 or (len(stream.shape) == 3 and stream.shape[2] in (1, 3, 4, target.channels))
    return False
