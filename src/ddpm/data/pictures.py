"""From any image that Pillow opens, or an array of them, to uint8 pixels of a given size."""

import errno
import functools
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ddpm.data import colour
from ddpm.errors import UserError, first_line

# EPS would be run through Ghostscript; Pillow only recognises the others, it can't decode them.
NOT_STILL_IMAGES = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}


class Target(NamedTuple):
    """What images are made into. None keeps their own size, and their own channels (three, for files)."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    colour_profiles: bool = True


class Picture(NamedTuple):
    pixels: np.ndarray
    """uint8 HWC, made into the target."""
    own_size: tuple[int, int]
    """The upright image's height and width before that."""


class Unreadable(Exception):
    """This one image can't be used. The message says why."""


class NotAnImage(Unreadable):
    pass


@functools.cache
def formats_by_extension() -> dict[str, str]:
    usable = {*Image.registered_extensions().values()} & Image.OPEN.keys() - NOT_STILL_IMAGES
    return {extension: name for extension, name in Image.registered_extensions().items() if name in usable}


def decode(file: IO[bytes], target: Target) -> Picture:
    """The first frame, upright, in sRGB and over white."""
    formats = sorted(set(formats_by_extension().values()), key=lambda name: (name not in ("JPEG", "PNG"), name))
    image = None
    try:
        with Image.open(file, formats=formats) as image:
            if target.size:
                # A JPEG decodes several times faster at 1/2 to 1/8 scale; twice the target leaves room to antialias.
                side = 2 * max(target.size)
                image.draft(None, (side, side))
            return from_pillow(image, target)
    except UnidentifiedImageError:
        raise NotAnImage("empty, or in a format that Pillow doesn't read; convert it to JPEG or PNG") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; shrink it first") from None
    except (Unreadable, UserError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the disk or the network failed, not the image
        raise (NotAnImage if image is None else Unreadable)(first_line(error)) from None


def from_pillow(image: Image.Image, target: Target) -> Picture:
    if target.channels not in (None, 1, 3):
        raise UserError(f"Image files give 1 or 3 channels, not {target.channels}. Change the channels, or use arrays.")
    upright = ImageOps.exif_transpose(image)
    to_srgb = colour.transform_for(image) if target.colour_profiles else None
    return Picture(_fit(_to_8_bits(upright), target.size, target.channels or 3, to_srgb), upright.size[::-1])


def fit_arrays(images: np.ndarray, target: Target) -> np.ndarray:
    """uint8 NHWC, treated as the same images in files would be."""
    own_size, own_channels = images.shape[1:3], images.shape[3]
    size, channels = target.size or own_size, target.channels or (3 if own_channels == 4 else own_channels)
    if (size, channels) == (own_size, own_channels):
        return images
    if channels == own_channels and channels not in (1, 3):
        planes = [fit_arrays(images[..., [index]], Target(size, 1)) for index in range(channels)]
        return np.concatenate(planes, axis=-1)
    if own_channels > 4 or channels not in (1, 3):
        raise UserError(f"Can't make {channels} channels from images with {own_channels}. Ask for {own_channels}.")
    planar = images[..., 0] if own_channels == 1 else images
    return np.stack([_fit(Image.fromarray(image), size, channels) for image in planar])


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise Unreadable(f"its values run from {values.min():g} to {values.max():g}, not within 0 to {white}")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _fit(
    image: Image.Image, size: tuple[int, int] | None, channels: int, to_srgb: ImageCms.ImageCmsTransform | None = None
) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(to_srgb.input_mode if to_srgb else "L" if image.mode == "L" else "RGB")
    if size:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    if to_srgb:
        image = to_srgb.apply(image)  # after shrinking, where it costs next to nothing
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))
