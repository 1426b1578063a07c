"""Decoding any still picture that Pillow opens."""

import contextlib
import errno
import functools
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ddpm.data import colour
from ddpm.data.fitting import check_size, counting, fit_arrays, fit_picture, flattened, from_array, surveyed, to_8_bits
from ddpm.data.targets import NotAnImage, Picture, Target, Unreadable
from ddpm.data.values import Survey
from ddpm.errors import UserError, first_line

# EPS would be run through Ghostscript; Pillow only recognises the others, it can't decode them.
NOT_STILL_IMAGES = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}


@functools.cache
def formats_by_extension() -> dict[str, str]:
    usable = {*Image.registered_extensions().values()} & Image.OPEN.keys() - NOT_STILL_IMAGES
    return {extension: name for extension, name in Image.registered_extensions().items() if name in usable}


def decode(file: IO[bytes], target: Target) -> Picture:
    """The first frame, upright, in sRGB and over white."""
    with opened(file) as image:
        if target.size and not target.crop:
            # A JPEG decodes several times faster at 1/2 to 1/8 scale; twice the target leaves room to antialias.
            side = 2 * max(target.size)
            image.draft(None, (side, side))
        return from_pillow(image, target)


@contextlib.contextmanager
def opened(file: IO[bytes]) -> Iterator[Image.Image]:
    formats = sorted(set(formats_by_extension().values()), key=lambda name: (name not in ("JPEG", "PNG"), name))
    with blaming_the_file(NotAnImage):
        image = Image.open(file, formats=formats)
    with blaming_the_file(), image:
        yield image


@contextlib.contextmanager
def blaming_the_file(kind: type[Unreadable] = Unreadable) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise NotAnImage("empty, or in a format that Pillow doesn't read; convert it to JPEG or PNG") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; shrink it first") from None
    except (Unreadable, UserError, MemoryError):
        raise
    except Exception as error:  # decoders raise many kinds of error on damaged files
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the disk or the network failed, not the image
        raise kind(" ".join(str(error).split())[:400].rstrip(".") or first_line(error)) from None


def from_pillow(image: Image.Image, target: Target) -> Picture:
    upright = ImageOps.exif_transpose(image)
    own_size, to_srgb = upright.size[::-1], colour.transform_for(image) if target.colour_profiles else None
    check_size(own_size, target)
    if (
        upright.mode == "P"
        and target.levels
        and not set(np.unique(np.asarray(upright.convert("RGB")))) <= set(target.levels)
    ):
        upright = Image.fromarray(np.asarray(upright))  # its palette only shows the labels in colours
    if upright.mode.startswith(("I", "F")):
        values = np.asarray(upright)[..., None]
        if upright.mode == "I" and values.min() >= 0 and values.max() < 2**16:
            values = values.astype(np.uint16)  # Pillow has widened it
        if target.dtype != "uint8":
            return from_array(values, target)
        survey = surveyed(values[None], target, channels=1 if target.finds_grey else 3)
        with counting(survey):
            grey = to_8_bits(values)[..., 0]
        grey[values[..., 0] == upright.info.get("transparency", np.nan)] = 255
        flat = Image.fromarray(grey)
    else:
        flat = flattened(upright, to_srgb, keep_alpha=target.channels == 4)
        survey = _survey_picture(flat, target)
    with counting(survey):
        if target.levels or target.dtype not in (None, "uint8") or target.channels not in (None, 1, 3, 4):
            values = np.atleast_3d(np.asarray(flat.convert("RGB") if flat.mode == "CMYK" else flat))
            return Picture(fit_arrays(values[None], target)[0], own_size, survey)
        return Picture(
            fit_picture(flat, None if target.crop else target.size, target.channels or 3, to_srgb), own_size, survey
        )


def _survey_picture(image: Image.Image, target: Target) -> Survey:
    is_resized = target.resizes(image.size[::-1])
    if image.mode == "L":
        return Survey.of(np.asarray(image)[None, ..., None], 3, is_resized)
    glance = Survey.of(np.asarray(image.resize((8, 8), Image.Resampling.NEAREST).convert("RGB"))[None], 3, is_resized)
    if not glance.is_grey and glance.levels is None:
        return glance
    return Survey.of(np.asarray(image.convert("RGB"))[None], 3, is_resized)
