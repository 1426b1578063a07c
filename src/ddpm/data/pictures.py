"""From any image that Pillow opens, or an array of them, to pixels of a given size, type and channels."""

import contextlib
import errno
import functools
from collections.abc import Iterator
from typing import IO, NamedTuple, Self

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ddpm.config import DataConfig
from ddpm.data import colour
from ddpm.data.values import Survey
from ddpm.errors import UserError, first_line

# EPS would be run through Ghostscript; Pillow only recognises the others, it can't decode them.
NOT_STILL_IMAGES = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}


NO_DATA = 1e30
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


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
    _check_size(own_size, target)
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
        with _counting(survey):
            grey = _to_8_bits(values)[..., 0]
        grey[values[..., 0] == upright.info.get("transparency", np.nan)] = 255
        flat = Image.fromarray(grey)
    else:
        flat = _flattened(upright, to_srgb, keep_alpha=target.channels == 4)
        survey = _survey_picture(flat, target)
    with _counting(survey):
        if target.levels or target.dtype not in (None, "uint8") or target.channels not in (None, 1, 3, 4):
            values = np.atleast_3d(np.asarray(flat.convert("RGB") if flat.mode == "CMYK" else flat))
            return Picture(fit_arrays(values[None], target)[0], own_size, survey)
        return Picture(
            _fit(flat, None if target.crop else target.size, target.channels or 3, to_srgb), own_size, survey
        )


def from_array(values: np.ndarray, target: Target, alpha: bool | None = None) -> Picture:
    """One HWC image."""
    survey = surveyed(values[None], target, alpha)
    with _counting(survey):
        return Picture(fit_arrays(values[None], target, alpha)[0], values.shape[:2], survey)


def surveyed(images: np.ndarray, target: Target, alpha: bool | None = None, channels: int | None = None) -> Survey:
    if images.dtype.kind not in "buif":
        raise Unreadable(f"it holds {images.dtype} values, not real numbers")
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise Unreadable("it holds NaN or infinity; replace those values, as numpy.nan_to_num does")
    if images.dtype.kind == "f" and max(-float(images.min()), float(images.max())) > NO_DATA:
        raise Unreadable("it marks missing data with a value near infinity; replace those values")
    if _has_alpha(images, alpha) and images.shape[3] == 4:
        images = images[..., :3]
    return Survey.of(images, channels or images.shape[3], target.resizes(images.shape[1:3]))


def fit_arrays(images: np.ndarray, target: Target, alpha: bool | None = None) -> np.ndarray:
    """NHWC, treated as the same images in files would be. Unless told, only 8-bit images have `alpha`."""
    own_size, own, alpha = images.shape[1:3], images.shape[3], _has_alpha(images, alpha)
    _check_size(own_size, target)
    images, channels = _as_type(images, target), target.channels or (3 if own == 4 and alpha else own)
    size = target.size if target.resizes(own_size) else None
    if size is None and channels == own:
        return images
    is_picture = images.dtype == np.uint8 and not target.levels
    if is_picture and channels in (1, 3) and (alpha or own in (1, 3)):
        planar = images[..., 0] if own == 1 else images
        return np.stack([_fit(_flattened(Image.fromarray(image)), size, channels) for image in planar])
    images = _with_channels(images, channels, alpha)
    if size is None:
        return images
    planes = [
        [_resized(plane, size, is_picture, bool(target.levels)) for plane in image]
        for image in np.moveaxis(images, 3, 1)
    ]
    return np.moveaxis(np.array(planes), 1, 3)


@contextlib.contextmanager
def _counting(survey: Survey) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        error.survey = survey
        raise


def _has_alpha(images: np.ndarray, alpha: bool | None) -> bool:
    return images.dtype == np.uint8 and images.shape[3] in (2, 4) if alpha is None else alpha


def _check_size(own_size: tuple[int, ...], target: Target) -> None:
    if target.crop and target.size and (own_size[0] < target.size[0] or own_size[1] < target.size[1]):
        raise Unreadable(f"at {own_size[0]}x{own_size[1]} it is smaller than a patch; lower data.image_size")


def _survey_picture(image: Image.Image, target: Target) -> Survey:
    is_resized = target.resizes(image.size[::-1])
    if image.mode == "L":
        return Survey.of(np.asarray(image)[None, ..., None], 3, is_resized)
    glance = Survey.of(np.asarray(image.resize((8, 8), Image.Resampling.NEAREST).convert("RGB"))[None], 3, is_resized)
    if not glance.is_grey and glance.levels is None:
        return glance
    return Survey.of(np.asarray(image.convert("RGB"))[None], 3, is_resized)


def _as_type(images: np.ndarray, target: Target) -> np.ndarray:
    own, wanted = images.dtype, np.dtype(target.dtype or images.dtype)
    if target.dtype is None or own == wanted:
        return images
    if own == np.uint8 and not target.levels:
        raise Unreadable(f"it is 8-bit, so its values are not in the units of {wanted} images")
    is_wide = own.kind in "iu" and own.itemsize > 2
    if wanted == np.uint8 and own.kind != "b" and not target.levels and not (is_wide and images.max() < 256):
        return _to_8_bits(images)
    return _rounded(images, wanted)


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind not in "iu":
        return values.astype(dtype)
    return np.clip(np.rint(values, dtype=np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Pillow's own conversion clips deep images at 255."""
    white = 1 if values.dtype.kind == "f" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise Unreadable(f"its values run from {values.min():g} to {values.max():g}, not within 0 to {white}")
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)


def _with_channels(images: np.ndarray, channels: int, alpha: bool) -> np.ndarray:
    own, white = images.shape[3], np.iinfo(images.dtype).max if images.dtype.kind in "iu" else 1
    if channels == own:
        return images
    if own - alpha not in (1, 3) or channels not in (1, 3, 4):
        raise Unreadable(f"it has {own} channel(s), which can't be made into {channels}")
    colours = images[..., : own - alpha].astype(np.float32)
    opacity = images[..., -1:] if alpha else np.full_like(images[..., :1], white)
    if alpha and channels != 4:
        colours = white + (colours - white) * (opacity / white)
    if channels == 1 and colours.shape[3] == 3:
        colours = colours[..., :1] + ((colours - colours[..., :1]) @ LUMA)[..., None]  # so that grey stays exact
    elif channels > 1:
        colours = np.broadcast_to(colours, (*colours.shape[:3], 3))
    return _rounded(np.concatenate([colours, opacity], axis=3) if channels == 4 else colours, images.dtype)


def _resized(plane: np.ndarray, size: tuple[int, int], is_picture: bool, is_labels: bool) -> np.ndarray:
    if is_picture:
        return _fit(Image.fromarray(plane), size, 1)[..., 0]
    resampling = Image.Resampling.NEAREST if is_labels else Image.Resampling.BICUBIC
    resized = ImageOps.fit(Image.fromarray(plane.astype(np.float32)), size[::-1], resampling)
    return _rounded(np.clip(np.asarray(resized), plane.min(), plane.max()), plane.dtype)  # bicubic overshoots at edges


def _flattened(
    image: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None = None, keep_alpha: bool = False
) -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if keep_alpha:
            return image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(to_srgb.input_mode if to_srgb else "L" if image.mode == "L" else "RGB")


def _fit(
    image: Image.Image, size: tuple[int, int] | None, channels: int, to_srgb: ImageCms.ImageCmsTransform | None = None
) -> np.ndarray:
    if size:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    if to_srgb:  # after shrinking, where it costs next to nothing
        alpha = image.getchannel("A") if image.mode == "RGBA" else None
        image = to_srgb.apply(image.convert(to_srgb.input_mode))
        if alpha:
            image.putalpha(alpha)
    return np.atleast_3d(np.asarray(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])))
